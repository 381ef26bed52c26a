"""The `bnorm` command: batch normalisation."""

from dnnbackend.driver import flags
from dnnbackend.driver.activation import ActivationFlags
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
from dnnbackend.runtime.dtypes import DType, bfloat16, float16, float32
from dnnbackend.runtime.spec import TensorSpec

EPSILON = BatchNorm(None, None).epsilon  # the driver has no flag for it, so use our default
MODE_HELP = "0 per-activation, 1 spatial"

_SWAPPED = "a logged -s or -r alone is read as ROCm 6.4 means it; ROCm 7.2 means the other flag"
_ACTIVATION = ActivationFlags(
    "fxyz", ("activ_mode", "activ_alpha", "activ_beta", "activ_gamma"), (0, 1, 1, 1)
)


def norm_parameter(data: TensorSpec, spatial: int) -> TensorSpec:
    """The spec of a scale, offset, mean or variance: per channel if `spatial`, else per element."""
    return TensorSpec(data.shape[1:2] if spatial else data.shape[1:], float32)


def _read(given: Given, dtype: DType) -> list[Job]:
    x = read_tensor(given, "layout", read_image(given, "dhw" if given["in_d"] else "hw"), dtype)
    param = norm_parameter(x, given["mode"])
    settings = EPSILON, _ACTIVATION.read(given)
    saves, runs = given["save"], given["run"]
    # ROCm 6.4 logs -s and -r swapped. Only a line that has -I is known to be from a later release.
    if given.logged and "inverse_variance" not in given:
        saves, runs = runs, saves
        if given["forw"] == 1 and saves != runs:
            given.notes.append(_SWAPPED)
    if given["forw"] == 2:
        problem = batch_norm.batch_norm_inference(x, param, param, param, param, None, *settings)
    elif given["forw"] or not given["back"]:
        running = param if runs else None
        problem = batch_norm.batch_norm_training(x, param, param, running, running, None, *settings)
    else:
        saved = param if saves or runs else None  # in a backward pass, both mean saved statistics
        problem = batch_norm.batch_norm_backward(
            x, x, param, param, None, None, saved, saved, None, None, *settings, frozen=False
        )
    return [Job(problem)]


def write(problem: BatchNormProblem) -> Values:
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
        flags.PRINT_CONV,
        flags.TUNING_POLICY,
        flags.BUFFER_CHECK,
        *flags.NO_BLENDING,
        refused("I", "inverse_variance", "0", "inference takes the variance itself"),
    ),
    _read,
)
