"""The `layernorm`, `t5layernorm` and `groupnorm` commands."""

import attrs

from dnnbackend.driver import flags
from dnnbackend.driver.activation import FORWARD_FIRST, PASSES, read_passes, write_pass
from dnnbackend.driver.command import Job
from dnnbackend.driver.flags import COUNT, SIZE, SWITCH, Family, Flag, Given, Values, shown
from dnnbackend.driver.tensors import joined, layout_name, read_tensor, write_layout
from dnnbackend.ops.group_norm import GroupNormProblem, group_norm
from dnnbackend.ops.layer_norm import LayerNormProblem, layer_norm
from dnnbackend.ops.norm import NormProblem
from dnnbackend.runtime.dtypes import DType, bfloat16, float16, float32, float64
from dnnbackend.runtime.spec import Shape, TensorSpec

_SPATIAL = "in_d", "in_h", "in_w"
_T5_PLAIN, _T5_SCALED = 4, 5  # the driver's help says 5 and 6, but its kernels go by these

_NO_AXIS = "MIOpen does not log a layer norm's axis or epsilon, so the last axis and 1e-5 are used"
_NO_DIRECTION = "MIOpen logs t5layernorm's backward pass as -F 1 too, so it runs as a forward pass"
_DEFAULT_DEPTH = "groupnorm without -D has a depth of 14, as in the driver; give -D 0 for none"
_NO_LAYOUT = "a layout or strides in -X/--input have no effect: the driver drops them too"


def _passes(given: Given, forward: NormProblem) -> list[Job]:
    training = forward.as_training()
    backward = forward.as_backward(forward.y, training.saved_mean, training.saved_inv_std)
    backward = attrs.evolve(backward, dx=forward.x)
    return read_passes(given, Job(forward if given["forw"] == 1 else training), Job(backward))


def _input(text: str) -> tuple[Shape, str]:
    """The sizes of `2x3x8` or `2x3x8x8,NHWC`, and what follows them."""
    sizes, _, order = text.partition(",")
    return tuple(map(SIZE, sizes.split("x"))), order


def _read_input(given: Given) -> Shape:
    if given["input"][1]:
        given.notes.append(_NO_LAYOUT)
    return tuple(given["input"][0])


def _logged_shape(given: Given) -> Shape:
    """The logger writes a flag for each axis that the tensor has. No default applies."""
    longs = [given.family.by_spelling[short].long for short in ("-n", "-c")]
    for long in longs:
        if long not in given or not given[long]:
            raise given.error(long, "give both -n and -c a size, as MIOpen's log does")
    return tuple(filter(None, (given[long] for long in (*longs, *_SPATIAL) if long in given)))


def _has_logged_sizes(given: Given) -> bool:
    """The drivers of both layer norms refuse the -n and -c that the logger writes."""
    return not {"-n", "-c"}.isdisjoint(word.partition("=")[0] for word in given.words)


def _layer_shape(given: Given) -> Shape:
    """The sizes as the driver of ROCm 7 takes them."""
    batch, channels, depth, height, width = (given[long] for long in ("in_n", "in_c", *_SPATIAL))
    if not (channels or depth or height):
        return batch, width
    if not (channels and height):
        raise given.error("in_h" if channels else "in_c", "it can be 0 only with -C 0 -H 0 -D 0")
    return (batch, channels, depth, height, width) if depth else (batch, channels, height, width)


def _read_layer_norm(given: Given, dtype: DType) -> list[Job]:
    if "input" in given:  # ROCm 6.4's form, which by default runs only the forward pass
        shape = _read_input(given)
        given.values.setdefault("forw", 1)
    elif _has_logged_sizes(given):
        shape = _logged_shape(given)
        if "normalized_dim" not in given:
            given.values["normalized_dim"] = len(shape) - 1
            given.notes.append(_NO_AXIS)
    else:
        shape = _layer_shape(given)
    if (axis := given["normalized_dim"]) >= len(shape):
        raise given.error("normalized_dim", f"x has no axis {axis}: its sizes are {joined(shape)}")
    if given["layout"] == "NW" and len(shape) != 2:
        raise given.error("layout", "NW needs -C 0 -H 0 -D 0")
    x = read_tensor(given, "layout", shape, dtype)
    parameter = TensorSpec(shape[axis:], dtype) if given["mode"] else None
    forward = layer_norm(x, parameter, parameter, axis, given["eps"], False)
    return _passes(given, attrs.evolve(forward, y=x))


def _read_rms_norm(given: Given, dtype: DType) -> list[Job]:
    shape = _logged_shape(given) if _has_logged_sizes(given) else _read_input(given)
    if given.logged:
        given.notes.append(_NO_DIRECTION)
    scale = None if given["mode"] == _T5_PLAIN else TensorSpec(shape[-1:], dtype)
    return _passes(given, layer_norm(TensorSpec(shape, dtype), scale, None, -1, given["eps"], True))


def _group_shape(given: Given) -> Shape:
    """The sizes as the driver takes them."""
    batch, channels = given["batchsize"], given["in_channels"]
    depth, height, width = (given[long] for long in _SPATIAL)
    if height and "in_h" in given and "in_d" not in given:
        given.notes.append(_DEFAULT_DEPTH)
    if depth and "in_d" in given and not height:
        given.notes.append(given.family.by_long["in_d"].note("groupnorm"))
    return tuple(filter(None, (batch, channels, depth if height else 0, height, width)))


def _read_group_norm(given: Given, dtype: DType) -> list[Job]:
    shape = _logged_shape(given) if given.logged else _group_shape(given)
    if given["in_channels"] % given["num_groups"]:
        raise given.error("num_groups", f"it must divide the {given['in_channels']} channels")
    x = TensorSpec(shape, dtype)
    parameter = TensorSpec(shape[1:2], dtype) if given["mode"] else None
    forward = group_norm(x, parameter, parameter, given["num_groups"], given["eps"], None)
    return _passes(given, forward)


def _write_spatial(sizes: Shape) -> Values:
    return dict(zip(_SPATIAL, (0, 0, *sizes)[-3:], strict=True))


def _write_shared(problem: NormProblem) -> Values:
    has_parameters = bool(problem.scale or problem.offset)
    return {"eps": problem.epsilon, "mode": int(has_parameters), **write_pass(problem.kind)}


def write_layer_norm(problem: LayerNormProblem) -> Values:
    x = problem.x
    if x.rank == 2:
        sizes = {"in_n": x.shape[0], "in_c": 0, **_write_spatial(x.shape[1:])}
    elif x.rank in (4, 5):
        sizes = {"in_n": x.shape[0], "in_c": x.shape[1], **_write_spatial(x.shape[2:])}
        sizes["layout"] = write_layout(x)
    else:  # only the driver of ROCm 6.4 takes other ranks
        sizes = {"input": joined(x.shape)}
    return {**sizes, "normalized_dim": problem.axis, **_write_shared(problem)}


def write_rms_norm(problem: LayerNormProblem) -> Values:
    return {
        **_write_shared(problem),
        "input": joined((*problem.statistics_shape, problem.count)),
        "mode": _T5_SCALED if problem.scale else _T5_PLAIN,
    }


def write_group_norm(problem: GroupNormProblem) -> Values:
    batch, channels, *spatial = problem.x.shape
    return {
        "batchsize": batch,
        "in_channels": channels,
        **_write_spatial(tuple(spatial) or (1,)),
        "num_groups": problem.groups,
        **_write_shared(problem),
    }


def _bases(name: str) -> dict[str, DType]:
    """The driver has no suffix for float32, but the logger writes one."""
    return {name: float32, f"{name}fp16": float16, f"{name}bfp16": bfloat16, f"{name}fp32": float32}


def _epsilon(text: str) -> float:
    if (value := flags.real(text)) < 0:
        raise ValueError("it cannot be negative")
    return value


def _layout(text: str) -> str:
    return "NW" if text.upper() == "NW" else layout_name(text)


_EPSILON = Flag("e", "eps", "0.00001", _epsilon, "added to the variance")
_MODE = shown("m", "mode", 0, SWITCH, "1 with a scale and an offset, 0 without")
_INPUT = shown("X", "input", "100x3x32x32", _input, "the input's sizes")

LAYER_NORM = Family(
    "layer norm",
    _bases("layernorm"),
    (
        shown("Nn", "in_n", 100, SIZE, "batch size; with -n and -c, only the sizes given are axes"),
        shown("Cc", "in_c", 3, COUNT, "input channels; 0, with -H 0, for a matrix"),
        Flag("D", "in_d", "0", COUNT, "input depth; 0 for none"),
        shown("H", "in_h", 32, COUNT, "input height"),
        shown("W", "in_w", 32, SIZE, "input width"),
        attrs.evolve(_INPUT, help="all the sizes instead, as in ROCm 6.4; -F then defaults to 1"),
        Flag("L", "layout", "", _layout, "NCHW, NHWC, NCDHW, NDHWC or NW"),
        shown("o", "normalized_dim", 3, COUNT, "the first of the axes that are normalised"),
        _EPSILON,
        _MODE,
        PASSES,
        *flags.control_flags(10),
    ),
    _read_layer_norm,
    size_flags="NnCcDHWX",
)

RMS_NORM = Family(
    "RMS norm over the last axis",
    _bases("t5layernorm"),
    (
        _INPUT,
        *(
            Flag(short, f"in_{short.lower()}", "0", COUNT, "a logged size, instead of -X")
            for short in "ncDHW"
        ),
        _EPSILON,
        shown("m", "mode", _T5_SCALED, flags.integer(4, 6), "5 or 6 with a scale, 4 without"),
        PASSES,
        *flags.control_flags(10),
    ),
    _read_rms_norm,
    size_flags="ncX",
)

GROUP_NORM = Family(
    "group norm",
    _bases("groupnorm") | {"groupnormfp64": float64},
    (
        shown("n", "batchsize", 32, SIZE, "batch size"),
        shown("c", "in_channels", 32, SIZE, "input channels"),
        shown("D", "in_d", 14, COUNT, "input depth; 0 for none"),
        shown("H", "in_h", 14, COUNT, "input height; 0 for neither height nor depth"),
        shown("W", "in_w", 14, SIZE, "input width"),
        shown("g", "num_groups", 4, SIZE, "groups of channels"),
        _EPSILON,
        _MODE,
        FORWARD_FIRST,
        *flags.control_flags(10),
    ),
    _read_group_norm,
    size_flags="ncDHW",
)
