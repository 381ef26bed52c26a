"""The `lrn` command: local response normalisation."""

from dnnbackend.driver import flags
from dnnbackend.driver.activation import PASSES, read_passes, write_pass
from dnnbackend.driver.command import Job
from dnnbackend.driver.flags import SWITCH, Family, Flag, Given, Values, inert, shown
from dnnbackend.driver.tensors import read_image, write_image
from dnnbackend.ops.lrn import LrnDescriptor, LrnProblem, lrn, lrn_backward
from dnnbackend.runtime.dtypes import DType, float16, float32
from dnnbackend.runtime.spec import TensorSpec


def _read(given: Given, dtype: DType) -> list[Job]:
    x = TensorSpec(read_image(given), dtype)
    numbers = given["lrnN"], given["alpha"], given["beta"], given["lrnK"]
    descriptor = LrnDescriptor(*numbers, mode=f"{given['mode']}_channel")
    return read_passes(given, Job(lrn(x, descriptor)), Job(lrn_backward(x, x, x, descriptor)))


def write(problem: LrnProblem) -> Values:
    descriptor, shape = problem.lrn, problem.x.shape
    if len(shape) == 5:  # a 3-D LRN is always cross-channel, so spatial axes can be merged
        shape = (*shape[:2], shape[2] * shape[3], shape[4])
    return {
        **write_image(shape),
        "mode": descriptor.mode.removesuffix("_channel"),
        "lrnN": descriptor.size,
        "alpha": descriptor.alpha,
        "beta": descriptor.beta,
        "lrnK": descriptor.bias,
        **write_pass(problem.kind),
    }


_MODE = flags.choice("within", "cross", **{"0": "within", "1": "cross"})  # logs use numbers

LRN = Family(
    "local response normalisation",
    {"lrn": float32, "lrnfp16": float16},
    (
        *flags.image_flags(100),
        shown("m", "mode", "within", _MODE, "within or cross (channels)"),
        shown("N", "lrnN", 5, flags.SIZE, "window size"),
        Flag("A", "alpha", "0.001", flags.real, "the weight of the squares"),
        Flag("B", "beta", "0.75", flags.real, "the exponent"),
        Flag("K", "lrnK", "1", flags.real, "the constant term"),
        PASSES,
        *flags.control_flags(10),
        inert("b", "back", "1", "-F chooses the passes", SWITCH),
        flags.PRINT_CONV,
    ),
    _read,
)
