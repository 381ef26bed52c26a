"""Pooling, resizing and sums in oneDNN, and the faults that they route around."""

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check

pytestmark = pytest.mark.backend("onednn")

layouts = pytest.mark.parametrize("layout", list(dnn.Layout))
STEM = dnn.PoolingDescriptor("max", 3, 2, 1)


def image(*shape, layout=dnn.Layout.CHANNELS_LAST, dtype="float32"):
    return dnn.TensorSpec.packed(shape, dtype, layout)


def check_served(support, problem, data=Data.NORMAL):
    assert support.plan(problem).algorithm.startswith("onednn")
    check(support, Case(problem, {}, data))


@layouts
@pytest.mark.parametrize("mode", list(dnn.PoolingMode))
def test_pooling_is_served(support, layout, mode):
    x, pooling = image(2, 17, 9, 7, layout=layout), dnn.PoolingDescriptor(mode, 3, 2, 1)
    training = support.problem("pool_training", x, pooling)
    y, reserve = training.y, training.indices
    backward = support.problem("pool_backward", x, y, y, pooling, reserve=reserve)
    for problem in support.problem("pool", x, pooling), training, backward:
        check_served(support, problem, Data.INTEGERS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_window_of_the_whole_image_is_served(support, dtype):
    pooling = dnn.PoolingDescriptor("max", 17)  # its taps need over 8 bits
    check_served(
        support, support.problem("pool_training", image(1, 5, 17, 17, dtype=dtype), pooling)
    )


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_maximum_keeps_what_is_not_finite(support, value):
    x = np.ones((1, 17, 6, 6), np.float32)
    x[0, 16, :2, :2] = value
    y, reserve = support.pool_training(x, STEM)
    np.testing.assert_equal(y.numpy()[0, 16, 0, 0], value)
    np.testing.assert_equal(support.pool(x, STEM).numpy(), y.numpy())
    assert reserve.numpy()[0, 16, 0, 0] == 0


def test_padding_does_not_tie_with_the_lowest_number(support):
    x = np.array([[[np.finfo(np.float32).min, 1, 2]]], np.float32)
    _, reserve = support.pool_training(x, dnn.PoolingDescriptor("max", 2, padding=1))
    assert reserve.numpy().tolist() == [[[0, 2]]]


def test_only_the_maximum_takes_an_infinite_gradient(support):
    x = np.arange(17 * 16, dtype=np.float32).reshape(1, 17, 4, 4)
    y, reserve = support.pool_training(x, STEM)
    dx = support.pool_backward(x, y, np.full(y.shape, np.inf, np.float32), STEM, reserve=reserve)
    assert np.count_nonzero(dx.numpy()) == y.size


def test_a_wrong_reserve_is_an_error(support):
    x, y = np.ones((1, 2, 4, 4), np.float32), np.ones((1, 2, 2, 2), np.float32)
    reserve = support.device.full(y.shape, -1, "int32")
    with pytest.raises(dnn.InvalidArgumentError, match="reserve"):
        support.pool_backward(x, y, y, STEM, reserve=reserve)


def test_the_overhang_does_not_count(support):
    pooling = dnn.PoolingDescriptor("average_inclusive", 3, 2, 1, ceil_mode=True)
    y = support.pool(np.full((1, 1, 4), 6, np.float32), pooling)
    assert y.numpy().tolist() == [[[4, 6, 3]]]


def test_a_narrow_gradient_is_rounded_once(support):
    x, pooling = image(1, 4, 12, 12, dtype="bfloat16"), dnn.PoolingDescriptor("average", 7, 1, 3)
    check(support, Case(support.problem("pool_backward", x, x, x, pooling)))


@layouts
@pytest.mark.parametrize("data", [Data.INTEGERS, Data.NON_FINITE])
def test_sums_are_served(support, layout, data):
    x = image(2, 17, 13, 11, layout=layout)
    check_served(support, support.problem("reduce", "mean", x, (2, 3), keepdims=True), data)
    check_served(support, support.problem("convolve_backward_bias", x), data)


@layouts
def test_global_pooling_is_a_reduction(support, layout):
    plan = support.plan(
        support.problem("adaptive_pool", image(2, 17, 7, 7, layout=layout), "average", 1)
    )
    assert [step.algorithm for step in plan.steps] == ["onednn"]


@layouts
@pytest.mark.parametrize(
    ("size", "mode", "align"),
    [(10, "nearest", False), (10, "linear", False), (15, "linear", False), (9, "linear", True)],
)
def test_resizing_is_served(support, layout, size, mode, align):
    x, y = (image(1, 9, side, side, layout=layout) for side in (5, size))
    forward = support.problem("resize", x, size, mode, align_corners=align)
    check_served(support, forward, Data.NON_FINITE)
    check_served(support, support.problem("resize_backward", y, x.shape, mode, align_corners=align))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("sizes", [(1,), (1, 1), (3, 1), (1, 3)])
def test_resizing_an_axis_of_size_1(support, mode, sizes):
    x, y = image(2, 24, *sizes), image(2, 24, *(2 * size for size in sizes))
    assert check(support, Case(support.problem("resize", x, y.shape[2:], mode, out=y)))
    assert check(support, Case(support.problem("resize_backward", y, x.shape, mode)))


def test_nearest_takes_our_elements(support):
    y = support.resize(np.arange(4, dtype=np.float32).reshape(1, 1, 4), 2)
    assert y.numpy().tolist() == [[[0, 2]]]


@pytest.mark.parametrize("channels", [3, 9])
def test_products_in_bands(support, channels):
    x = image(1, channels, 70, 66)
    check_served(support, support.problem("adaptive_pool", x, "average", (50, 49)))
