"""Worked answers and errors of resizing, adaptive pooling and transposed convolution."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnbackend as dnn
from tests.helpers import get, put, spec

NAN, INF = np.nan, np.inf
Conv = dnn.ConvolutionDescriptor


def row(support, values):
    return put(support, values, (1, 1, len(values)))


@pytest.mark.parametrize(
    ("x", "mode", "align", "y"),
    [
        ([1, 2, 3], "nearest", False, [1, 1, 2, 2, 3]),
        ([1, 2, 3, 4, 5], "nearest", False, [1, 3]),
        ([0, 4], "linear", False, [0, 1, 3, 4]),
        ([0, 6], "linear", True, [0, 2, 4, 6]),
        ([0, 2, 4, 10], "linear", False, [1, 7]),
        ([5, 2, 4], "linear", True, [5]),
        ([7], "linear", True, [7, 7, 7]),
        (
            [1, INF, 3, NAN],
            "linear",
            True,
            [1, INF, INF, INF, 3, NAN, NAN],
        ),  # no weight of 0 counts
    ],
)
def test_resize(support, x, mode, align, y):
    result = support.resize(row(support, x), len(y), mode, align_corners=align)
    assert_allclose(get(result)[0, 0], y, rtol=1e-6)


def test_nearest_rounds_as_float32_does_whatever_the_type(support):
    x, ones = put(support, [0, 1], (1, 1, 2), "float64"), put(support, 1, (1, 1, 82), "float64")
    assert_array_equal(get(support.resize(x, 82))[0, 0], [0] * 42 + [1] * 40)
    assert_array_equal(get(support.resize_backward(ones, x.shape))[0, 0], [42, 40])


def test_nearest_keeps_the_sign_of_a_zero(support):
    y = get(support.resize(put(support, [-0.0, 0.0], (1, 1, 1, 2)), (2, 3)))
    assert_array_equal(np.signbit(y)[0, 0], [[True, True, False]] * 2)


def test_nearest_counts_the_positions_of_an_axis_too_long_for_float32():
    problem = dnn.get_backend("reference").problem("resize", spec(1, 1, 2**24 + 1), 2**25 + 2)
    step = problem.nearest_step(*problem.sizes[0])
    assert int(step.dtype.type(2**25 + 1) * step) == 2**24 != int(step.dtype.type(2**25 - 1) * step)


def test_the_gradient_of_linear_keeps_what_the_border_clamps(support):
    dx = support.resize_backward(row(support, [4, 8, 16, 32]), (1, 1, 2), "linear")
    assert_array_equal(get(dx)[0, 0], [4 + 6 + 4, 2 + 12 + 32])


@pytest.mark.parametrize(
    ("mode", "x", "y", "dx"),
    [
        ("average", [1, 3, 8, 4, 0], [2, 5, 2], [3, 3 + 4, 4, 4 + 9, 9]),
        ("average_inclusive", [2, 4], [2, 3, 4], [6 + 6, 6 + 18]),
        ("max", [1, 3, 3, 2, 2], [3, 3, 2], [0, 6 + 12, 0, 18, 0]),
        ("max", [9, NAN, NAN, -INF, -INF], [NAN, NAN, -INF], [0, 6 + 12, 0, 18, 0]),
    ],
)
def test_adaptive_pooling_to_three(support, mode, x, y, dx):
    x, dy = row(support, x), row(support, [6, 12, 18])
    result, reserve = support.adaptive_pool_training(x, mode, 3)
    assert (reserve is None) == (mode != "max")
    for pooled in result, support.adaptive_pool(x, mode, 3):
        assert_allclose(get(pooled)[0, 0], y, rtol=1e-6)
    for given in reserve, None:
        gradient = support.adaptive_pool_backward(x, result, dy, mode, 3, reserve=given)
        assert_allclose(get(gradient)[0, 0], dx, rtol=1e-6)


def test_the_gradient_of_global_pooling_has_the_layout_of_x(support):
    x = put(support, 1, (2, 3, 4, 4), layout="channels_last")
    y = support.adaptive_pool(x, "average", 1)
    dx = support.adaptive_pool_backward(x, y, y, "average", 1)
    assert dx.layout == "channels_last"
    assert_array_equal(get(dx), np.full(x.shape, 1 / 16))


@pytest.mark.parametrize(
    ("conv", "extra", "y"),
    [
        (Conv(stride=2), 0, [1, 10, 102, 20, 200]),
        (Conv(padding=1, stride=2), 1, [10, 102, 20, 200]),
        (Conv(padding="same", stride=2), 0, [1, 10, 102, 20]),
        (Conv(padding="same", stride=4), 0, [1, 10, 100, 0, 2, 20, 200, 0]),
        (Conv(padding=((0, 1),), dilation=3), 2, [1, 2, 0, 10, 20, 0, 100, 200, 0]),
    ],
)
def test_transposed_convolution(support, conv, extra, y):
    x, w, bias = row(support, [1, 2]), row(support, [1, 10, 100]), put(support, [0.5])
    result = support.convolve_transposed(x, w, conv, output_padding=extra, bias=bias)
    assert_array_equal(get(result)[0, 0], np.add(y, 0.5))


def test_the_gradients_of_transposed_convolution(support):
    x, w, conv = row(support, [1, 2]), row(support, [1, -3]), Conv(dilation=2)
    layer = {"output_padding": 1, "bias": put(support, [4]), "activation": "relu"}
    y, reserve = support.convolve_transposed_training(x, w, conv, **layer)
    assert_array_equal(get(y)[0, 0], [5, 6, 1, 0, 4])
    dy = row(support, [1, 2, 4, 8, 16])
    for given in reserve, None:
        gradients = support.convolve_transposed_backward(x, w, dy, conv, reserve=given, **layer)
        assert [get(each).ravel().tolist() for each in gradients] == [[-11, 2], [5, 4], [23]]


X, Y, W = spec(1, 4, 6, 6), spec(1, 4, 2, 2), spec(4, 2, 3, 3)


@pytest.mark.parametrize(
    ("operation", "arguments", "keywords", "message"),
    [
        ("resize", (X, 0), {}, "size must be at least 1"),
        ("resize", (X, 2.0), {}, "size must be an integer"),
        ("resize", (X, (2, True)), {}, "each entry of size must be an integer"),
        ("resize", (X, (2, 2, 2)), {}, "size .* one entry for each of 2"),
        ("resize", (spec(1, 1, 2**30), 2**30), {}, "size .* is too large for x"),
        ("resize", (spec(4, 6), 2), {}, "x must be .* 1 to 3 spatial axes"),
        ("resize", (spec(1, 1, 0), 2), {}, "x may be empty only in the batch"),
        ("resize", (X, 2, "bilinear"), {}, "mode cannot be .* did you mean 'linear'"),
        ("resize", (X, 2), {"align_corners": True}, "align_corners needs the mode 'linear'"),
        ("resize", (X, 2, "linear"), {"align_corners": 1}, "align_corners must be True or False"),
        ("resize_backward", (Y, (1, 3, 6, 6)), {}, "x_shape .* only in its spatial sizes"),
        ("resize_backward", (Y, (6, 6)), {}, "x_shape .* only in its spatial sizes"),
        ("resize_backward", (Y, (1, 4, 0, 6)), {}, "x_shape may be empty only"),
        ("adaptive_pool", (X, "mean", 1), {}, "mode cannot be 'mean'"),
        ("adaptive_pool", (X, "max", (None, 2)), {}, "each entry of size must be an integer"),
        ("adaptive_pool_backward", (X, Y, X, "max", 2), {}, "dy must have shape"),
        ("adaptive_pool_backward", (X, Y, Y, "max", 3), {}, "y must have shape"),
        ("adaptive_pool_backward", (X, Y, Y, "max", 2), {"reserve": Y}, "reserve, from adaptive"),
        ("adaptive_pool_backward", (X, Y, Y, "average", 2), {"reserve": Y}, "reserve is given"),
        ("convolve_transposed", (X, spec(2, 4, 3, 3), Conv()), {}, r"w must be \(C, K/groups"),
        ("convolve_transposed", (X, W, Conv(groups=3)), {}, "x .* no multiple of groups=3"),
        ("convolve_transposed", (X, W, 2), {}, "conv must be of type"),
        ("convolve_transposed", (X, W, Conv(4)), {}, "padding .* leaves no output"),
        ("convolve_transposed", (X, W, Conv()), {"bias": spec(4)}, "bias must have shape"),
        ("convolve_transposed", (X, W, Conv()), {"output_padding": 1}, "output_padding .* smaller"),
        (
            "convolve_transposed",
            (X, W, Conv()),
            {"output_padding": -1},
            "output_padding must be at",
        ),
        (
            "convolve_transposed",
            (X, W, Conv()),
            {"output_padding": "0"},
            "output_padding must be an",
        ),
        ("convolve_transposed", (X, W, Conv()), {"output_padding": [0]}, "output_padding .* entry"),
        ("convolve_transposed", (X, W, Conv("same", 2)), {"output_padding": 1}, "must be 0 with"),
        ("convolve_transposed_backward", (X, W, X, Conv()), {}, "dy must have shape"),
    ],
)
def test_an_error_names_the_argument(operation, arguments, keywords, message):
    with pytest.raises(dnn.InvalidArgumentError, match=message):
        dnn.get_backend("reference").problem(operation, *arguments, **keywords)
