"""What the rocm tests share."""

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import judge
from tests.hipsim import control

TESTED_VERSION = "MIOpen 3.4.0"  # whose faults the tests expect to see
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


def batch_norm_passes(support, x, norm, activation=None):
    """Training, and the backward pass that is given all its results."""
    saved = norm.scale, norm.scale
    return [
        support.problem("batch_norm_training", x, norm, activation=activation),
        support.problem("batch_norm_backward", x, x, norm, *saved, y=x, activation=activation),
    ]


def pooling_passes(support, x, pooling):
    training = support.problem("pool_training", x, pooling)
    y, reserve = training.y, training.indices
    return [training, support.problem("pool_backward", x, y, y, pooling, reserve=reserve)]


def names(support, problem):
    return [runner.name for runner in support.runners(problem)]


def right_runners(support, problem, data=Data.NORMAL, **values):
    """The runners that gave the oracle's answer, a one-pass variance within its trait's bound."""
    verdicts = judge(support, Case(problem, values, data))
    return {v.algorithm for v in verdicts if not v.deviation or "one_pass_variance" in v.deviation}


def ones(support, problem):
    """An operand for each of the problem's inputs and outputs."""
    return [
        support.device.to_device(numpy.ones(each.shape), dtype=each.dtype, layout=each.layout)
        for each in problem.operands.values()
    ]


def miopen_problems(support):
    """A problem and an algorithm for each way in which MIOpen is called."""
    x, w, conv = spec(2, 4, 6, 6), spec(4, 4, 3, 3), dnn.ConvolutionDescriptor(padding=1)
    pooling, lrn = dnn.PoolingDescriptor("max", 2), dnn.LrnDescriptor(3)
    rnn = dnn.RnnDescriptor("lstm", 4, 3)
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
        *((each, "miopen") for each in batch_norm_passes(support, x, norm(4))),
        *((each, "fusion_na") for each in batch_norm_passes(support, x, norm(4), "relu")),
        (support.problem("pool", x, pooling), "miopen"),
        *((each, "miopen") for each in pooling_passes(support, x, pooling)),
        (support.problem("lrn", x, lrn), "miopen"),
        (support.problem("lrn_backward", x, x, x, lrn), "miopen"),
        (support.problem("activate", x, "tanh"), "miopen"),
        (support.problem("activate_backward", x, x, x, "tanh"), "miopen"),
        (support.problem("rnn_forward", spec(3, 2, 4), spec(rnn.parameter_count), rnn), "miopen"),
    ]


def solutions(support, problem):
    """MIOpen's own runners for a convolution, without the lowerings."""
    return [runner.name for runner in support.convolution_runners(problem)]
