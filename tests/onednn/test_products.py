"""Convolutions and matrix products, their packed filters, and activations."""

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend import ConvolutionDescriptor as Conv
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check

pytestmark = pytest.mark.backend("onednn")

ODD = np.array([np.nan, np.inf, -np.inf, -1, 0, 2, -1e-30, 1e-30], "f4")


def spec(*shape, layout="channels_last", dtype="float32"):
    return dnn.TensorSpec.packed(shape, dtype, layout)


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


@pytest.mark.parametrize("layout", list(dnn.Layout))
@pytest.mark.parametrize(
    ("w", "conv"),
    [((40, 34, 3, 3), Conv(1, 2)), ((24, 34, 1, 1), Conv()), ((34, 1, 3, 3), Conv(1, groups=34))],
    ids=["dense", "pointwise", "depthwise"],
)
def test_usual_convolutions_run_in_onednn(support, layout, w, conv):
    x, w = spec(2, 34, 9, 7, layout=layout), spec(*w, layout=layout)
    y = support.problem("convolve", x, w, conv).y
    epilogue = {"bias": spec(w.shape[0]), "side_input": y, "activation": "silu"}
    for problem in (
        support.problem("fused_convolve", x, w, conv, **epilogue),
        support.problem("convolve_backward_data", y, w, conv, x.shape),
        support.problem("convolve_backward_filter", x, y, conv, w.shape),
    ):
        algorithm = support.plan(problem).algorithm
        assert algorithm.startswith("onednn")
        assert algorithm in check(support, Case(problem))


@pytest.mark.parametrize(
    ("x", "w", "conv"),
    [
        ((1, 64, 2, 2, 6), (16, 64, 3, 1, 2), Conv((1, 0, 1))),
        ((1, 64, 3, 1), (2, 64, 1, 3), Conv(((0, 1), (1, 3)), (2, 3))),
        ((2, 24, 9, 3, 4), (24, 1, 3, 1, 1), Conv((1, 0, 0), groups=24)),
    ],
    ids=["3-D", "unwritten scratch", "3-D along one axis"],
)
def test_a_filter_gradient_in_bfloat16_is_right(support, x, w, conv):
    x, dy = spec(*x, dtype="bfloat16"), spec(*conv.output_shape(x, w), dtype="bfloat16")
    assert check(support, Case(support.problem("convolve_backward_filter", x, dy, conv, w)))


def test_int8_keeps_every_digit_of_a_long_sum(support):
    x, w = np.full((1, 2049, 1, 1), 127, "int8"), np.full((16, 2049, 1, 1), 127, "int8")
    assert (support.convolve(x, w, Conv()).numpy() == 2049 * 127 * 127).all()


def test_int8_keeps_the_last_bit_of_a_filter(support):
    x, w = np.full((1, 16, 3, 3), 127, "int8"), np.full((16, 16, 3, 3), 127, "int8")
    assert (support.convolve(x, w, Conv()).numpy() == 144 * 127 * 127).all()


@pytest.mark.parametrize("mode", ["softplus", "mish", "log", "exp", "relu6", "hard_sigmoid"])
@pytest.mark.parametrize("data", [Data.WIDE, Data.NON_FINITE])
def test_activations_that_onednn_gets_wrong(support, mode, data):
    problem = support.problem("activate", spec(2, 17, 9, 7), mode)
    assert support.plan(problem).algorithm in check(support, Case(problem, data=data))


def test_relu_alone_is_exact(support):
    y = support.activate(np.tile(ODD, 9), "relu", algorithm="onednn").numpy()
    assert y.tobytes() == np.tile(np.maximum(ODD, 0), 9).tobytes()


def test_a_fused_relu_keeps_nan_and_is_exact_without_deviations(support):
    x, w, want = ODD[:, None], np.ones((1, 1), "f4"), np.maximum(ODD, 0)
    y = support.linear(x, w, activation="relu", algorithm="onednn").numpy()[:, 0]
    np.testing.assert_array_equal(y, np.where(np.isneginf(ODD), np.nan, want))
    assert not np.signbit(y[3:]).any()
    strict = support.with_config(allow_deviations=False)
    np.testing.assert_array_equal(strict.linear(x, w, activation="relu").numpy()[:, 0], want)


def test_an_eager_call_reads_its_filter_anew(support):
    x, w = np.ones((1, 16, 5, 5), "f4"), np.ones((16, 16, 3, 3), "f4")
    for value in 1, 2:
        w[...] = value
        assert (support.convolve(x, w, Conv()).numpy() == 144 * value).all()


def network(support, w, matrix):
    def function(x):
        y = support.convolve(x, w, Conv(1))
        return support.linear(support.reduce("mean", y, (2, 3)), matrix)

    return function


def test_a_frozen_program_holds_only_packed_filters_and_shares_them(support, reference):
    w, matrix, x = random(64, 64, 3, 3), random(64, 64), random(3, 64, 6, 6)
    function = network(support, *map(support.device.as_tensor, (w, matrix)))
    want = network(reference, w, matrix)(x).numpy()
    program = support.compile(function, x)
    held = support.device.allocator.current_bytes
    other = support.compile(function, x[:2], share=program)  # one row may get another packing
    assert support.device.allocator.current_bytes == held
    w[...] = matrix[...] = 0
    np.testing.assert_allclose(program(x).numpy(), want, atol=1e-3)
    np.testing.assert_allclose(other(x[:2]).numpy(), want[:2], atol=1e-3)
    assert program.explain().count("packed once") == 2
    assert program.constant_bytes == w.nbytes + matrix.nbytes
    assert program.scratch_bytes < w.nbytes


def test_a_live_program_packs_nothing_ahead(support):
    w, matrix, x = random(64, 64, 3, 3), random(64, 64), random(2, 64, 6, 6)
    program = support.compile(network(support, w, matrix), x, freeze=False)
    assert program(x).numpy().any()
    w[...] = 0
    assert not program(x).numpy().any()


def test_a_logged_program_logs_its_convolution(support, capsys):
    logging, x = support.with_config(log_commands=True), random(2, 64, 6, 6)
    program = logging.compile(network(logging, random(64, 64, 3, 3), random(64, 64)), x)
    capsys.readouterr()
    program(x)
    assert " conv " in capsys.readouterr().err


@pytest.mark.parametrize(("size", "window"), [((50,), (31,)), ((9, 3, 4), (5, 1, 1))])
def test_a_depthwise_window_along_one_axis_gets_the_depthwise_kernel(support, size, window):
    x, w, conv = spec(2, 24, *size), spec(24, 1, *window), Conv("same", groups=24)
    for problem in (
        support.problem("fused_convolve", x, w, conv, side_input=x),
        support.problem("convolve_backward_data", x, w, conv, x.shape),
    ):
        assert "onednn_channels_last" in check(support, Case(problem))


@pytest.mark.parametrize("shape", [(65537, 1), (17, 1031, 1)])
def test_a_long_column_is_written_whole(support, shape):
    x, y = random(*shape), np.zeros((*shape[:-1], 4), "f4")[..., :1]
    support.transform(x, out=y)
    np.testing.assert_array_equal(y, x)
    support.elementwise("add", x, x, out=y)
    np.testing.assert_array_equal(y, 2 * x)


def test_a_strided_pointwise_filter_gradient_stays_within_its_scratch(support):
    x, dy = spec(1, 4, 12, 12), spec(1, 4, 6, 6)
    problem = support.problem("convolve_backward_filter", x, dy, Conv(stride=2), (4, 4, 1, 1))
    right = check(support, Case(problem))
    assert "onednn_blocked" in right
    assert "onednn_channels_last" not in right
