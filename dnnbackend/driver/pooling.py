"""The `pool` command: max and average pooling."""

import itertools
from collections.abc import Sequence

import attrs

from dnnbackend.driver import flags
from dnnbackend.driver.activation import PASSES, read_passes, write_pass
from dnnbackend.driver.command import Job
from dnnbackend.driver.flags import COUNT, SIZE, Family, Flag, Given, Values, inert, refused, shown
from dnnbackend.driver.tensors import (
    LAYOUTS,
    at_least_2d,
    joined,
    layout_name,
    read_axes,
    read_image,
    write_axes,
    write_layout,
    write_padding,
)
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.pooling import (
    PoolingDescriptor,
    PoolingProblem,
    pool,
    pool_backward,
    pool_training,
)
from dnnbackend.runtime.dtypes import DType, bfloat16, float16, float32
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec, packed_strides

_MODES = {"max": "max", "avg": "average", "avg_in": "average_inclusive"}
_STRIDE = flags.integer(0, 2**62)


def _tensor(text: str) -> tuple[Shape, Shape] | None:
    """The shape and strides of `2x3x8x8`, `2x3x8x8,NHWC` or `2x3x8x8,192x64x8x1`."""
    if not text:
        return None
    sizes, _, order = text.partition(",")
    shape = tuple(map(SIZE, sizes.split("x")))
    if order[:1].isdigit():
        strides = tuple(map(_STRIDE, order.split("x")))
        rank = len(strides)
    else:
        layout, rank = LAYOUTS.get(layout_name(order), (Layout.CHANNELS_FIRST, len(shape)))
        strides = packed_strides(shape, layout)
    if len(shape) not in (4, 5) or rank != len(shape):
        raise ValueError("give 4 or 5 sizes, and a layout or strides for as many axes")
    return shape, strides


def _read_tensor(given: Given, long: str, like: TensorSpec) -> TensorSpec:
    if given[long] is None:
        return like
    shape, strides = given[long]
    if shape != like.shape:
        raise given.error(long, f"its sizes must be {joined(like.shape)}")
    spec = TensorSpec(shape, like.dtype, strides)
    if spec.overlaps_itself():
        raise given.error(long, "with these strides, elements overlap")
    return spec


def _read(given: Given, dtype: DType) -> list[Job]:
    if given["input"] is None:
        raise given.error("input", "give its sizes, such as 2x3x8x8")
    x = _read_tensor(given, "input", TensorSpec(given["input"][0], dtype))
    axes = "dhw"[5 - x.rank :]
    window, stride = read_axes(given, "win", axes), read_axes(given, "pool_stride", axes)
    for long in "win_d", "pool_stride_d":
        if x.rank == 5 and not given[long]:
            raise given.error(long, "it cannot be 0 in a 3-D problem")
    padding = given["pad_mode"]
    if padding == "default":
        padding = read_axes(given, "pad", axes)
    pooling = PoolingDescriptor(_MODES[given["mode"]], window, stride, padding)
    if given.logged and not given["forw"]:  # in a log, -F 0 means only the backward pass
        given.values["forw"] = 2
    forward = pool(x, pooling) if given["forw"] == 1 else pool_training(x, pooling)
    forward = attrs.evolve(forward, y=_read_tensor(given, "output", forward.y))
    if given["forw"] == 1:
        return [Job(forward)]
    dy = _read_tensor(given, "doutput", forward.y.like())
    backward = pool_backward(x, forward.y, dy, forward.indices, pooling)
    backward = attrs.evolve(backward, dx=_read_tensor(given, "dinput", x.like()))
    return read_passes(given, Job(forward), Job(backward))


def _read_older(given: Given, dtype: DType) -> list[Job]:
    shape = read_image(given, "dhw"[-given["spatial_dim"] :])
    given.values |= {"input": (shape, packed_strides(shape))}
    given.values |= dict.fromkeys(["output", "dinput", "doutput"])
    return _read(given, dtype)


def is_older_form(words: Sequence[str]) -> bool:
    """Whether each size has its own flag, as before 2022, instead of one `-W 2x3x8x8`."""
    names = {word.partition("=")[0] for word in words}
    pairs = itertools.pairwise(words)
    has_one_size = any(name in ("-D", "-H", "-W") and value.isdigit() for name, value in pairs)
    return has_one_size or not names.isdisjoint(OLDER_POOL.by_spelling.keys() - POOL.by_spelling)


def _write_tensor(spec: TensorSpec) -> str:
    sizes = joined((*spec.shape[:2], *at_least_2d(spec.shape[2:])))
    has_gaps = not spec.is_packed(spec.layout) and spec.rank > 3
    if has_gaps and min(spec.strides) >= 0 and not spec.overlaps_itself():
        return f"{sizes},{joined(spec.strides)}"
    return f"{sizes},{write_layout(spec)}".rstrip(",")


def write(problem: PoolingProblem) -> Values:
    pooling, x, y = problem.pooling, problem.x, problem.y
    if pooling.dilation != 1:
        raise UnsupportedError("MIOpenDriver has no dilated pooling")
    others = (
        ("output", y, x.like(y.shape)),
        ("doutput", problem.dy, y.like()),
        ("dinput", problem.dx, x.like()),
    )
    return {
        "input": _write_tensor(x),
        **{long: _write_tensor(spec) for long, spec, usual in others if spec and spec != usual},
        **write_axes("win", pooling.window),
        **write_padding(pooling.padding),
        **write_axes("pool_stride", pooling.stride),
        "mode": next(name for name, mode in _MODES.items() if mode == pooling.mode),
        **write_pass(problem.kind),
    }


_INDEX_TYPE = flags.choice(*(f"miopenIndexUint{bits}" for bits in (8, 16, 32, 64)))
_OPAQUE = "each backend has its own format for indices"

POOL = Family(
    "max and average pooling",
    {"pool": float32, "poolfp16": float16, "poolbfp16": bfloat16},
    (
        shown("W", "input", "100x3x32x32,NCHW", _tensor, "sizes, then a layout or strides"),
        Flag("O", "output", "", _tensor, "the output, written in the same way"),
        Flag("D", "dinput", "", _tensor, "the input's gradient"),
        Flag("H", "doutput", "", _tensor, "the output's gradient"),
        shown("Z", "win_d", 3, COUNT, "window depth"),
        shown("y", "win_h", 3, SIZE, "window height"),
        shown("x", "win_w", 3, SIZE, "window width"),
        Flag("o", "pad_d", "0", COUNT, "padding in depth"),
        Flag("p", "pad_h", "0", COUNT, "padding in height"),
        Flag("q", "pad_w", "0", COUNT, "padding in width"),
        Flag("s", "pool_stride_d", "1", COUNT, "stride in depth"),
        Flag("v", "pool_stride_h", "1", SIZE, "stride in height (conv has -u for it)"),
        Flag("u", "pool_stride_w", "1", SIZE, "stride in width"),
        Flag(
            "z",
            "pad_mode",
            "default",
            flags.choice("default", "same", "valid"),
            "default, same or valid",
        ),
        shown("m", "mode", "max", flags.choice(*_MODES), "max, avg, or avg_in to count padding"),
        PASSES,
        *flags.control_flags(10),
        inert("M", "index_position", "0", _OPAQUE, flags.SWITCH),
        inert("I", "index_type", "miopenIndexUint8", _OPAQUE, _INDEX_TYPE),
        attrs.evolve(flags.PRINT_CONV, long="print"),
        flags.PAD_VALUE,
        refused("j", "in_data", "", flags.NO_FILES),
        refused("k", "out_data", "", flags.NO_FILES),
        inert("l", "dump_root", "", flags.NO_FILES),
    ),
    _read,
)

OLDER_POOL = attrs.evolve(
    POOL,
    flags=(
        *flags.image_flags(100),
        Flag("D", "in_d", "32", SIZE, "input depth"),
        Flag("d", "spatial_dim", "2", flags.integer(2, 3), "spatial axes"),
        *(flag for flag in POOL.flags if flag.parse is not _tensor),
    ),
    read=_read_older,
)
