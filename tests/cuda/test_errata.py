"""For each fault of cuDNN's, a problem that shows it unless it is routed around."""

from ctypes import c_double, c_int, c_uint, c_void_p

import attrs
import numpy
import pytest

import dnnbackend as dnn
from dnnbackend import ConvolutionDescriptor as Conv
from dnnbackend.binding import Library
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.cuda import errata, legacy
from tests.helpers import KINDS, convolution

pytestmark = pytest.mark.backend("cuda")

FIRST, LAST = dnn.Layout.CHANNELS_FIRST, dnn.Layout.CHANNELS_LAST

GRADIENTS = {
    "asymmetric": ((2, 32, 12, 12), (32, 32, 3, 3), Conv("same", 2), "float32", FIRST),
    "narrow_data_sums": ((2, 32, 14, 14), (32, 1, 3, 3), Conv(1, groups=32), "float16", FIRST),
    "narrow_depthwise_sums": ((2, 32, 14, 14), (32, 1, 3, 3), Conv(1, groups=32), "float16", LAST),
    "narrow_split_sums": ((2, 128, 14, 14), (64, 128, 1, 1), Conv(0, 2), "bfloat16", LAST),
    "narrow_gemm_sums": ((1, 3, 8, 8, 8), (16, 3, 1, 1, 1), Conv(), "bfloat16", LAST),
    "winograd_5x5": ((8, 32, 8, 8), (64, 8, 5, 5), Conv(groups=4), "float32", LAST),
    "three_groups_tf32": ((2, 12, 2, 4), (12, 4, 1, 4), Conv(groups=3), "float32", LAST),
    "five_groups": ((4, 20, 28, 28), (20, 4, 1, 1), Conv(groups=5), "float32", FIRST),
    "three_groups_split": ((32, 12, 7, 7), (12, 4, 1, 1), Conv(groups=3), "float16", LAST),
    "three_groups": ((2, 12, 7, 7), (12, 4, 2, 3), Conv(0, (2, 1), (1, 2), 3), "bfloat16", LAST),
}


@pytest.fixture(params=["surveyed", "renumbered"])
def either(support, request, monkeypatch):
    """The backend as it is, and as it would be with a cuDNN that numbers its engines otherwise."""
    if request.param == "renumbered":
        is_faulty = errata.is_faulty
        monkeypatch.setattr(errata, "_SURVEYED", set())
        monkeypatch.setattr(
            errata,
            "is_faulty",
            lambda handle, engine, problem: is_faulty(
                handle, attrs.evolve(engine, index=-1), problem
            ),
        )
    with type(support)(dnn.Config()) as opened:
        yield opened


@pytest.mark.parametrize("fault", GRADIENTS)
def test_gradients_are_right(either, fault):
    support = either
    x, w, conv, dtype, layout = GRADIENTS[fault]
    x, w, y = (dnn.TensorSpec.packed(s, dtype, layout) for s in (x, w, conv.output_shape(x, w)))
    support = support.with_config(allow_tf32=True)
    for problem in (
        support.problem("convolve_backward_data", y, w, conv, x.shape),
        support.problem("convolve_backward_filter", x, y, conv, w.shape),
        support.problem("convolve_backward_filter", x, y, conv, w.shape, accumulate=True),
    ):
        assert check(support, Case(problem))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_cross_check_keeps_the_sound_engines(support, either, kind, dtype):
    if kind.endswith("filter"):  # engine 17 hides a Winograd transform, and so fails the check
        support, either = (s.with_config(denied_algorithms=["eng17*"]) for s in (support, either))
    for x, w in [((32, 64, 56, 56), (64, 64, 3, 3)), ((32, 256, 14, 14), (256, 256, 3, 3))]:
        problem = convolution(support, kind, x, w, dtype, LAST, padding=1)
        assert either.plan(problem).algorithm == support.plan(problem).algorithm


def test_tf32_leaves_the_side_input_alone(either):
    support = either
    shapes = (3, 1, 6, 8, 3), (3, 1, 2, 2, 1), (3,), (3, 3, 5, 7, 3)
    x, w, bias, side = (dnn.TensorSpec(shape, "float32") for shape in shapes)
    problem = support.problem("fused_convolve", x, w, Conv(), bias=bias, side_input=side)
    assert check(support.with_config(allow_tf32=True), Case(problem, data=Data.INTEGERS))


def test_without_deviations_a_nan_stays_in_its_group(support):
    x, w = numpy.ones((2, 64, 9, 9)), numpy.ones((64, 8, 3, 3))
    x[:, 0] = numpy.nan
    x, w = (support.device.to_device(each, dtype="float16", layout=LAST) for each in (x, w))
    y = support.with_config(allow_deviations=False).convolve(x, w, Conv(groups=8)).numpy()
    assert numpy.isnan(y[:, :8]).all()
    assert (y[:, 8:] == 72).all()


def test_the_default_maximum_keeps_minus_infinity(support):
    x = support.device.to_device(numpy.full((1, 2, 4, 4), -numpy.inf, "float32"))
    assert numpy.isneginf(support.pool(x, dnn.PoolingDescriptor("max", 2)).numpy()).all()


def test_cudnns_lrn_is_spoiled_by_a_large_value_outside_the_window(support, handle):
    """It slides one sum along the channels. That is why it has no runner."""
    spike = numpy.ones((1, 12, 1, 2), "float32")
    spike[0, 1] = 1e4
    x = support.device.to_device(spike)
    y = support.lrn(x, dnn.LrnDescriptor(3, alpha=1, beta=1))
    assert y.numpy()[0, 8] == pytest.approx(0.5)

    signatures = {
        "cudnnCreateLRNDescriptor": [c_void_p],
        "cudnnDestroyLRNDescriptor": [c_void_p],
        "cudnnSetLRNDescriptor": [c_void_p, c_uint, *[c_double] * 3],
        "cudnnLRNCrossChannelForward": [c_void_p, c_void_p, c_int, *[c_void_p] * 6],
    }
    library = Library(handle.cudnn.dll, signatures, dnn.LibraryError)
    library.cudnnSetLRNDescriptor(window := legacy.descriptor(library, "LRN"), 3, 1, 1, 1)
    data, (one, zero) = legacy.array(handle.cudnn, x.spec), legacy.overwriting(x.dtype)
    arguments = window, 0, one, data, x.pointer, zero, data, y.pointer
    handle.enqueue(support.device.default_stream, library.cudnnLRNCrossChannelForward, *arguments)
    assert (y.numpy()[0, 8] > 0.6).all()


@pytest.mark.parametrize("layout", [FIRST, LAST])
@pytest.mark.parametrize("mode", ["max", "average"])
def test_pooling_backward_is_right_on_ties(support, mode, layout):
    pooling, shape = dnn.PoolingDescriptor(mode, 3, 2, 1), (2, 8, 14, 14)
    x, y = (
        dnn.TensorSpec.packed(s, "float16", layout) for s in (shape, pooling.output_shape(shape))
    )
    problem = support.problem("pool_backward", x, y, y, pooling)
    assert "cudnn" in check(support, Case(problem, data=Data.INTEGERS))
    assert not support.plan(problem).traits


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("size", [1, 6])
def test_an_odd_number_of_narrow_groups_stays_within_y(support, dtype, size):
    x, w = (
        dnn.TensorSpec.packed(s, dtype, "channels_last") for s in [(1, 12, 1, size), (12, 4, 1, 3)]
    )
    problem = support.problem("convolve", x, w, dnn.ConvolutionDescriptor((0, 1), groups=3))
    assert check(support.with_config(allow_tf32=True), Case(problem))


def test_tf32_leaves_a_channels_last_side_input_alone(either):
    support = either
    x, w, y = (
        dnn.TensorSpec.packed(s, "float32", LAST)
        for s in [(2, 2, 5, 5), (5, 2, 1, 1), (2, 5, 5, 5)]
    )
    bias = dnn.TensorSpec((5,), "float32")
    problem = support.problem("fused_convolve", x, w, Conv(dilation=3), bias=bias, side_input=y)
    assert check(support.with_config(allow_tf32=True), Case(problem, seed=74))


def test_the_relu_cell_declares_that_its_gradient_loses_a_nan(support):
    rnn = dnn.RnnDescriptor("relu", 2, 2)
    x, params = (
        dnn.TensorSpec((3, 1, 2), "float32"),
        dnn.TensorSpec((rnn.parameter_count,), "float32"),
    )
    plans = [
        support.plan(support.problem("rnn_forward", x, params, rnn, training=training))
        for training in (False, True)
    ]
    assert [plan.traits for plan in plans] == [set(), {"non_finite"}]
