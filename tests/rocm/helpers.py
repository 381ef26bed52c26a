"""What the rocm tests share."""

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from tests.hipsim import control

KINDS = ["convolve", "convolve_backward_data", "convolve_backward_filter"]

needs_simulator = pytest.mark.skipif(not control.is_active(), reason=control.SKIP_REASON)


def spec(*shape, dtype="float32", layout="channels_first"):
    return dnn.TensorSpec.packed(shape, dtype, layout)


def norm(*shape):
    return dnn.BatchNorm(*[spec(*shape)] * 4)


def convolution(support, kind, x, w, dtype="float32", layout="channels_first", **settings):
    conv = dnn.ConvolutionDescriptor(**settings)
    y = conv.output_shape(x, w)
    x, w, y = (spec(*shape, dtype=dtype, layout=layout) for shape in (x, w, y))
    arguments = [(x, w, conv), (y, w, conv, x.shape), (x, y, conv, w.shape)]
    return support.problem(kind, *arguments[KINDS.index(kind)])


def names(support, problem):
    return [runner.name for runner in support.runners(problem)]


def right_runners(support, problem, data=Data.NORMAL):
    """The runners that compiled. All of them gave the oracle's answer."""
    return set(check(support, Case(problem, data=data)))


def ones(support, problem):
    """An operand for each of the problem's inputs and outputs."""
    return [
        support.device.to_device(numpy.ones(each.shape), dtype=each.dtype, layout=each.layout)
        for each in problem.operands.values()
    ]


def miopen_problems(support):
    """A problem and an algorithm for each way in which MIOpen is called."""
    x, w, conv = spec(2, 4, 6, 6), spec(4, 4, 3, 3), dnn.ConvolutionDescriptor(padding=1)
    convolutions = [
        support.problem("convolve", x, w, conv),
        support.problem("convolve_backward_data", x, w, conv, x.shape),
        support.problem("convolve_backward_filter", x, x, conv, w.shape),
    ]
    fused = support.problem(
        "fused_convolve", x, w, conv, bias=spec(4), batch_norm=norm(4), activation="relu"
    )
    return [
        *((each, name) for each in convolutions for name in solutions(support, each)),
        (fused, "fusion_cbna"),
        (support.problem("batch_norm_inference", x, norm(4)), "miopen"),
        (support.problem("batch_norm_inference", x, norm(4), activation="relu"), "fusion_na"),
        (support.problem("pool", x, dnn.PoolingDescriptor("max", 2)), "miopen"),
        (support.problem("activate", x, "tanh"), "miopen"),
    ]


def solutions(support, problem):
    """MIOpen's own runners for a convolution, without the lowerings."""
    return [runner.name for runner in support.convolution_runners(problem)]
