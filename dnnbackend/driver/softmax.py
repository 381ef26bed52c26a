"""The `softmax` command."""

import math

from dnnbackend.driver import flags
from dnnbackend.driver.activation import PASSES, read_passes, write_pass
from dnnbackend.driver.command import Job
from dnnbackend.driver.flags import SWITCH, Family, Flag, Given, Values, shown
from dnnbackend.driver.tensors import read_image, write_image
from dnnbackend.ops.softmax import SoftmaxProblem, softmax, softmax_backward
from dnnbackend.runtime.dtypes import DType, bfloat16, float16, float32
from dnnbackend.runtime.spec import Shape, TensorSpec

_FAST, _ACCURATE, _LOG = range(3)
_INSTANCE, _CHANNEL = range(2)


def _read(given: Given, dtype: DType) -> list[Job]:
    shape = read_image(given)
    if given["mode"] == _INSTANCE:
        shape = shape[0], math.prod(shape[1:])
    if given["algorithm"] == _FAST:
        given.notes.append("softmax -a 0 runs as -a 1: the maximum is always subtracted")
    x, log = TensorSpec(shape, dtype), given["algorithm"] == _LOG
    return read_passes(given, Job(softmax(x, 1, log)), Job(softmax_backward(x, x, 1, log)))


def as_channels(problem: SoftmaxProblem) -> Shape:
    """An NCHW shape whose channels lie in memory as the problem's axis does when it is packed."""
    y = problem.y.like()
    if (y.rank, problem.axis) == (4, 1) and y.is_packed():
        return y.shape
    length, step = y.shape[problem.axis], y.strides[problem.axis]
    return y.size // (length * step), length, 1, step


def write(problem: SoftmaxProblem) -> Values:
    return {
        **write_image(as_channels(problem)),
        "algorithm": _LOG if problem.log else _ACCURATE,
        "mode": _INSTANCE if (problem.y.rank, problem.axis) == (2, 1) else _CHANNEL,
        **write_pass(problem.kind),
    }


SOFTMAX = Family(
    "softmax",
    {"softmax": float32, "softmaxfp16": float16, "softmaxbfp16": bfloat16},
    (
        *flags.image_flags(100),
        Flag("a", "algorithm", "1", flags.integer(0, 2), "0 or 1 softmax, 2 its logarithm"),
        shown("m", "mode", 1, SWITCH, "0 over each whole sample, 1 over the channels"),
        PASSES,
        *flags.control_flags(10),
        *flags.NO_BLENDING,
    ),
    _read,
)
