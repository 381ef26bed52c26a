"""The `conv` command: convolution, plain or transposed, in three directions."""

import re

import attrs

from dnnbackend.driver import flags
from dnnbackend.driver.command import Job
from dnnbackend.driver.flags import COUNT, SIZE, Family, Flag, Given, Values, inert, refused, shown
from dnnbackend.driver.tensors import (
    layout_name,
    read_axes,
    read_image,
    read_tensor,
    write_axes,
    write_image,
    write_layout,
    write_padding,
)
from dnnbackend.ops.bias import convolve_backward_bias
from dnnbackend.ops.composite import bias_add
from dnnbackend.ops.convolution import (
    ConvolutionBase,
    ConvolutionDescriptor,
    ConvolutionProblem,
    convolve,
    filter_reach,
)
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.window import Padding, resolve_padding
from dnnbackend.runtime.dtypes import DType, bfloat16, float16, float32, int8
from dnnbackend.runtime.spec import Shape, TensorSpec

_DIRECTIONS = {"forward": 1, "backward_data": 2, "backward_filter": 4}
_TRANSPOSED = {"forward": "backward_data", "backward_data": "forward"}


def geometry_flags(batch: int, depth: int) -> tuple[Flag, ...]:
    """The flags for shapes and layouts. Depth flags accept 0, which logs give for 2-D problems."""
    return (
        *flags.image_flags(batch),
        shown("k", "out_channels", 32, SIZE, "output channels"),
        shown("y", "fil_h", 3, SIZE, "filter height"),
        shown("x", "fil_w", 3, SIZE, "filter width"),
        Flag("p", "pad_h", "0", COUNT, "padding in height"),
        Flag("q", "pad_w", "0", COUNT, "padding in width"),
        Flag("u", "conv_stride_h", "1", SIZE, "stride in height"),
        Flag("v", "conv_stride_w", "1", SIZE, "stride in width"),
        Flag("l", "dilation_h", "1", SIZE, "dilation in height"),
        Flag("j", "dilation_w", "1", SIZE, "dilation in width"),
        Flag("g", "group_count", "1", COUNT, "groups"),
        Flag("_", "spatial_dim", "2", flags.integer(2, 3), "spatial axes"),
        shown("!", "in_d", depth, COUNT, "input depth"),
        shown("@", "fil_d", 3, COUNT, "filter depth"),
        Flag("$", "pad_d", "0", COUNT, "padding in depth"),
        Flag("#", "conv_stride_d", "1", COUNT, "stride in depth"),
        Flag("^", "dilation_d", "1", COUNT, "dilation in depth"),
        Flag("I", "in_layout", "", layout_name, "NCHW, NHWC, NCDHW or NDHWC"),
        Flag("f", "fil_layout", "", layout_name, "the filter's layout"),
        Flag("O", "out_layout", "", layout_name, "the output's layout"),
        Flag(
            "z",
            "pad_mode",
            "default",
            flags.choice("default", "same", "valid", conv="default"),
            "default, same or valid",
        ),
        flags.PAD_VALUE,
    )


def read_spatial_axes(given: Given) -> str:
    """The axes' letters, "hw" or "dhw". Rejects a depth flag of 0 in a 3-D problem."""
    for long in "in_d", "fil_d", "conv_stride_d", "dilation_d":
        if given.values.get(long) == 0:
            if given["spatial_dim"] == 3:
                raise given.error(long, "it cannot be 0 in a 3-D problem")
            del given.values[long]  # 0 means "no depth", so do not report it as an ignored flag
    return "dhw"[-given["spatial_dim"] :]


def _read_groups(given: Given, *channels: int) -> int:
    groups: int = max(given["group_count"], 1)
    if any(count % groups for count in channels):
        raise given.error("group_count", f"{groups} does not divide the channels {channels}")
    return groups


def read_forward(given: Given, dtype: DType, axes: str, padding: Padding) -> ConvolutionProblem:
    x = read_tensor(given, "in_layout", read_image(given, axes), dtype)
    groups = _read_groups(given, x.shape[1], given["out_channels"])
    w_shape = given["out_channels"], x.shape[1] // groups, *read_axes(given, "fil", axes)
    stride, dilation = read_axes(given, "conv_stride", axes), read_axes(given, "dilation", axes)
    conv = ConvolutionDescriptor(padding, stride, dilation, groups)
    problem = convolve(x, read_tensor(given, "fil_layout", w_shape, dtype), conv)
    y = read_tensor(given, "out_layout", problem.y.shape, problem.y.dtype)
    return attrs.evolve(problem, y=y)


def read_padding(given: Given, axes: str) -> Shape:
    window = read_axes(given, "fil", axes)
    is_dilated = filter_reach(window, read_axes(given, "dilation", axes)) != window
    # Like the driver, ignore the pad mode for a dilated filter, and make "same" symmetric by
    # dropping its extra trailing pad.
    if is_dilated or given["pad_mode"] == "default":
        return read_axes(given, "pad", axes)
    sizes, stride = read_axes(given, "in", axes), read_axes(given, "conv_stride", axes)
    return tuple(before for before, _ in resolve_padding(given["pad_mode"], sizes, window, stride))


def _read_transposed(given: Given, dtype: DType, axes: str) -> ConvolutionProblem:
    """The plain convolution whose data gradient is the command's transposed convolution."""
    y = read_tensor(given, "in_layout", read_image(given, axes), dtype)
    # In a logged command, -k is the number of output channels per group.
    channels = given["out_channels"] * (max(given["group_count"], 1) if given.logged else 1)
    groups = _read_groups(given, y.shape[1], channels)
    stems = "fil", "pad", "conv_stride", "dilation", "trans_output_pad"
    window, pads, stride, dilation, extras = (read_axes(given, stem, axes) for stem in stems)
    sizes = []
    for axis, size, reach, pad, step, extra in zip(
        axes, y.shape[2:], filter_reach(window, dilation), pads, stride, extras, strict=True
    ):
        sizes.append((size - 1) * step + reach - 2 * pad + extra)
        if extra >= step:
            raise given.error(f"trans_output_pad_{axis}", "it must be less than the stride")
        if sizes[-1] < 1:
            raise given.error(f"pad_{axis}", "it leaves no output")
    x = read_tensor(given, "out_layout", (y.shape[0], channels, *sizes), dtype)
    w = read_tensor(given, "fil_layout", (y.shape[1], channels // groups, *window), dtype)
    return attrs.evolve(convolve(x, w, ConvolutionDescriptor(pads, stride, dilation, groups)), y=y)


def _read(given: Given, dtype: DType) -> list[Job]:
    axes, transposed = read_spatial_axes(given), given["mode"] == "trans"
    mask = given["forw"] or (1 if dtype == int8 else 7)
    if dtype == int8 and (mask > 1 or transposed or given["bias"]):
        flag = "forw" if mask > 1 else "mode" if transposed else "bias"
        raise given.error(flag, "int8 has only the plain forward convolution")
    if transposed:
        plain = _read_transposed(given, dtype, axes)
    else:
        plain = read_forward(given, dtype, axes, read_padding(given, axes))
    output = plain.x if transposed else plain.y
    problems: list[Problem] = []
    for kind, bit in _DIRECTIONS.items():
        if not mask & bit:
            continue
        problems.append(
            attrs.evolve(plain, kind=_TRANSPOSED.get(kind, kind) if transposed else kind)
        )
        if kind == "forward" and given["bias"]:
            problems.append(bias_add(output, TensorSpec(output.shape[1:2], dtype)))
        if kind == "backward_filter" and given["bias"]:
            problems.append(convolve_backward_bias(output, accumulate=False))
    return [Job(problem) for problem in problems]


def write_geometry(problem: ConvolutionBase) -> Values:
    return {
        **write_image(problem.x.shape),
        "out_channels": problem.w.shape[0],
        **write_axes("fil", problem.w.shape[2:]),
        **write_padding(problem.conv.padding),
        **write_axes("conv_stride", problem.conv.stride),
        **write_axes("dilation", problem.conv.dilation),
        "group_count": problem.conv.groups,
        "spatial_dim": max(problem.x.rank - 2, 2),
        "in_layout": write_layout(problem.x),
        "fil_layout": write_layout(problem.w),
        "out_layout": write_layout(problem.y),
    }


def write(problem: ConvolutionProblem) -> Values:
    return {**write_geometry(problem), "forw": _DIRECTIONS[problem.kind]}


def _solution(text: str) -> str:
    if not re.fullmatch(r"-[0-9]+|\w[\w.:,=+/ -]{0,199}", text, re.ASCII):
        raise ValueError("give a number or an algorithm's name")
    return text


_NO_VECTORS = "there are no vectorised layouts"
_NO_CASTS = "there are no 8-bit float types"

CONV = Family(
    "convolution, plain or transposed",
    {
        "conv": float32,
        "convfp32": float32,
        "convfp16": float16,
        "convbfp16": bfloat16,
        "convint8": int8,
    },
    (
        *geometry_flags(batch=100, depth=32),
        Flag("m", "mode", "conv", flags.choice("conv", "trans"), "conv, or trans for transposed"),
        Flag("Y", "trans_output_pad_h", "0", COUNT, "extra output height, when transposed"),
        Flag("X", "trans_output_pad_w", "0", COUNT, "extra output width"),
        Flag("%", "trans_output_pad_d", "0", COUNT, "extra output depth"),
        Flag("b", "bias", "0", flags.SWITCH, "also add a bias, and take its gradient"),
        shown(
            "F", "forw", 0, flags.integer(0, 7), "a sum of 1 forward, 2 data, 4 filter; 0 is all"
        ),
        Flag("S", "solution", "-1", _solution, "-1 find, 0 immediate, or an algorithm's name"),
        Flag("s", "search", "0", flags.SWITCH, "find, and let the vendor tune its kernels"),
        *flags.control_flags(10),
        inert("M", "math_type", "0", "the setting allow_tf32 decides", flags.integer(-1)),
        flags.PRINT_CONV,
        refused("Z", "tensor_vect", "0", _NO_VECTORS),
        refused("L", "vector_length", "1", _NO_VECTORS),
        refused("U", "in_cast_type", "-1", _NO_CASTS),
        refused("R", "wei_cast_type", "-1", _NO_CASTS),
        refused("T", "out_cast_type", "-1", _NO_CASTS),
        inert("G", "gpualloc", "0", "tensors are always filled from the host", flags.SWITCH),
        inert("N", "init_output_nan", "0", "verified outputs always start as NaN", flags.SWITCH),
        flags.TUNING_POLICY,
        flags.BUFFER_CHECK,
        flags.DUMP_OUTPUT,
        inert("C", "verification_cache", "", "the expected results are never stored"),
        refused("d", "in_data", "", flags.NO_FILES),
        refused("e", "weights", "", flags.NO_FILES),
        refused("a", "in_bias", "", flags.NO_FILES),
        refused("D", "dout_data", "", flags.NO_FILES),
    ),
    _read,
)
