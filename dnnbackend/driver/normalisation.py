"""`bnorm` and `lrn`."""

from dnnbackend.driver import flags
from dnnbackend.driver.activation import PASSES, ActivationFlags, read_passes, write_pass
from dnnbackend.driver.command import Job
from dnnbackend.driver.flags import SWITCH, Family, Flag, Given, Values, refused, shown
from dnnbackend.driver.tensors import (
    layout_name,
    read_image,
    read_tensor,
    write_image,
    write_layout,
)
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops import batch_norm
from dnnbackend.ops.batch_norm import BatchNorm, BatchNormProblem
from dnnbackend.ops.lrn import LrnDescriptor, LrnProblem, lrn, lrn_backward
from dnnbackend.runtime.dtypes import DType, bfloat16, float16, float32
from dnnbackend.runtime.spec import TensorSpec

EPSILON = BatchNorm(None, None).epsilon  # no flag sets it, so it is our default
MODE_HELP = "0 per-activation, 1 spatial"

_PRINT = Flag("P", "printconv", "1", SWITCH, f"no effect: {flags.PRINTS_SHAPES}")
_NO_BLENDING = "the result is not blended with the old output"
_ACTIVATION = ActivationFlags(
    "fxyz", ("activ_mode", "activ_alpha", "activ_beta", "activ_gamma"), (0, 1, 1, 1)
)


def norm_parameter(data: TensorSpec, spatial: int) -> TensorSpec:
    return TensorSpec(data.shape[1:2] if spatial else data.shape[1:], float32)


def _read_batch_norm(given: Given, dtype: DType) -> list[Job]:
    x = read_tensor(given, "layout", read_image(given, "dhw" if given["in_d"] else "hw"), dtype)
    each = norm_parameter(x, given["mode"])
    settings = EPSILON, _ACTIVATION.read(given)
    saves, runs = given["save"], given["run"]
    if given.logged and "inverse_variance" not in given:  # loggers without that flag swap these
        saves, runs = runs, saves
    if given["forw"] == 2:
        return [Job(batch_norm.batch_norm_inference(x, each, each, each, each, None, *settings))]
    if given["forw"] or not given["back"]:
        running = each if runs else None
        problem = batch_norm.batch_norm_training(x, each, each, running, running, None, *settings)
    else:
        saved = each if saves or runs else None  # a backward pass has no other statistics
        problem = batch_norm.batch_norm_backward(
            x, x, each, each, None, None, saved, saved, None, None, *settings, False
        )
    return [Job(problem)]


def write_batch_norm(problem: BatchNormProblem) -> Values:
    if problem.frozen:
        raise UnsupportedError("MIOpenDriver has no backward pass with frozen statistics")
    return {
        **write_image(problem.x.shape),
        "layout": write_layout(problem.x),
        "mode": int(problem.scale.rank == 1),
        "forw": {"backward": 0, "training": 1, "inference": 2}[problem.kind],
        "back": int(problem.kind == "backward"),
        "save": int(problem.saved_mean is not None),
        "run": int(problem.mean is not None),
        **_ACTIVATION.write(problem.activation),
    }


BNORM = Family(
    "batch normalisation",
    {
        "bnorm": float32,
        "bnormfp16": float16,
        "bnormbfp16": bfloat16,
        "bnormfp16fp32": float16,
        "bnormbfp16fp32": bfloat16,
    },
    (
        *flags.image_flags(32),
        Flag("D", "in_d", "0", flags.COUNT, "input depth; 0 for a 2-D problem"),
        Flag("L", "layout", "", layout_name, "NCHW, NHWC, NCDHW or NDHWC"),
        shown("m", "mode", 0, SWITCH, MODE_HELP),
        shown("F", "forw", 0, flags.integer(0, 2), "1 training, 2 inference, 0 as -b says"),
        Flag("b", "back", "0", SWITCH, "with -F 0: 1 backward, 0 training"),
        Flag("s", "save", "0", SWITCH, "backward takes saved statistics; training always saves"),
        Flag("r", "run", "0", SWITCH, "training updates running statistics; inference has them"),
        *_ACTIVATION.flags,
        *flags.control_flags(1),
        _PRINT,
        refused("A", "alpha", "1", _NO_BLENDING, flags.real),
        refused("B", "beta", "0", _NO_BLENDING, flags.real),
        refused("I", "inverse_variance", "0", "inference takes the variance itself"),
    ),
    _read_batch_norm,
)


def _read_lrn(given: Given, dtype: DType) -> list[Job]:
    x = TensorSpec(read_image(given), dtype)
    numbers = given["lrnN"], given["alpha"], given["beta"], given["lrnK"]
    descriptor = LrnDescriptor(*numbers, mode=f"{given['mode']}_channel")
    return read_passes(given, Job(lrn(x, descriptor)), Job(lrn_backward(x, x, x, descriptor)))


def write_lrn(problem: LrnProblem) -> Values:
    descriptor, shape = problem.lrn, problem.x.shape
    if len(shape) == 5:  # then the window runs across channels, and any folding of the rest does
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


_LRN_MODE = flags.choice("within", "cross", **{"0": "within", "1": "cross"})  # as it is logged

LRN = Family(
    "local response normalisation",
    {"lrn": float32, "lrnfp16": float16},
    (
        *flags.image_flags(100),
        shown("m", "mode", "within", _LRN_MODE, "within or cross (channels)"),
        shown("N", "lrnN", 5, flags.SIZE, "window size"),
        Flag("A", "alpha", "0.001", flags.real, "the weight of the squares"),
        Flag("B", "beta", "0.75", flags.real, "the exponent"),
        Flag("K", "lrnK", "1", flags.real, "the constant term"),
        PASSES,
        *flags.control_flags(10),
        Flag("b", "back", "1", SWITCH, "no effect: -F chooses the passes"),
        _PRINT,
    ),
    _read_lrn,
)
