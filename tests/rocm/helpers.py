"""What the rocm tests share."""

import os
import subprocess
import sys

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import judge
from tests.hipsim import control

TESTED_VERSION = "MIOpen 3.4.0"  # whose faults the tests expect to see
NAIVE = {"direct_85", "direct_86", "direct_87"}

needs_simulator = pytest.mark.skipif(not control.is_active(), reason=control.SKIP_REASON)


def spec(*shape, dtype="float32", layout="channels_first"):
    return dnn.TensorSpec.packed(shape, dtype, layout)


def has_opencl_convolutions(support):
    """MIOpen keeps them, and with them its only fusion with batch norm, to older GPUs."""
    return support.device.architecture.startswith(("gfx90", "gfx103"))


def need_opencl_convolutions(support):
    if not has_opencl_convolutions(support):
        pytest.skip(f"MIOpen has no OpenCL convolution for {support.device.architecture}")


def output_of(code, **variables):
    """What Python prints for this code in a new process. A variable of None is unset."""
    merged = {**os.environ, **variables}
    environment = {name: str(value) for name, value in merged.items() if value is not None}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def norm(*shape):
    return dnn.BatchNorm(*[spec(*shape)] * 4)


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
    rows, channel, saved = spec(8, 4), spec(4), spec(8)
    return [
        *((each, name) for each in convolutions for name in solutions(support, each)),
        (fused, "fusion_cbna" if has_opencl_convolutions(support) else "unfused"),
        (support.problem("matmul", spec(3, 4), spec(4, 5)), "rocblas"),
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
        (support.problem("softmax", rows), "miopen"),
        (support.problem("softmax_backward", rows, rows), "miopen"),
        (support.problem("layer_norm_training", rows, channel, channel), "miopen"),
        (
            support.problem("layer_norm_backward", rows, rows, saved_inv_std=saved, rms=True),
            "miopen",
        ),
        (support.problem("group_norm", rows, 4), "miopen"),
        (support.problem("reduce", "sum", rows, 1), "miopen"),
    ]


def solutions(support, problem):
    """MIOpen's own runners for a convolution, without the lowerings."""
    offered = (runner.name for runner in support.convolution_runners(problem))
    return [name for name in offered if not name.startswith("depthwise")]
