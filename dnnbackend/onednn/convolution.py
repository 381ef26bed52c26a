"""Convolution in its three directions, fused, and transposed."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from dnnbackend import Feature, Layout, Runner, UnsupportedError
from dnnbackend.extend import Slot
from dnnbackend.onednn import products
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.descriptors import Description, Format
from dnnbackend.onednn.enums import Algorithm, Arg, Propagation
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule, packed
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.transposed_convolution import TransposedConvolutionProblem

_WINDOWS = Feature.PADDING, Feature.ASYMMETRIC, Feature.STRIDE, Feature.DILATION, Feature.GROUPS
_HANDLES = ANY_STRIDES.union(_WINDOWS, products.EPILOGUES)
_DIRECT = Algorithm.CONVOLUTION_DIRECT
_BLOCK = 16  # channels
_EXACT_INT8_TERMS = 1 << 10  # oneDNN passes the sums through float32

_Convolution = ConvolutionBase | TransposedConvolutionProblem


def _geometry(problem: _Convolution) -> list[Any]:
    """The strides, the gaps between taps, and the padding before and after."""
    conv = problem.conv
    before, after = zip(*conv.padding, strict=True)
    return [conv.stride, [gap - 1 for gap in conv.dilation], before, after]


def _in_groups(w: Slot, groups: int) -> Slot:
    return w.reshape((groups, -1, *w.shape[1:])) if groups > 1 else w


def _image(schedule: Schedule, slot: Slot, layout: Layout | None) -> Format:
    return schedule.image(slot, layout) if layout else schedule.any(slot)


def _is_one_column(problem: ConvolutionBase) -> bool:
    """Whether it is depthwise along its first axis alone, in 1-D or 3-D."""
    conv, (filters, channels, *window) = problem.conv, problem.w.shape
    others = set(zip(window[1:], conv.stride[1:], conv.padding[1:], strict=True))
    is_depthwise = channels == 1 < conv.groups == filters
    return is_depthwise and len(window) != 2 and others <= {(1, 1, (0, 0))}


def _operands(schedule: Schedule, problem: ConvolutionBase, *names: str) -> list[Any]:
    """The geometry, the filter in its groups, and the images."""
    slots, geometry = [schedule[name] for name in names], _geometry(problem)
    if _is_one_column(problem):  # the depthwise kernels are 2-D, and take no wide window
        slots = [schedule.reshaped(each, (*each.shape[:3], -1), may_copy=False) for each in slots]
        geometry = [(each[0], plain) for each, plain in zip(geometry, (1, 0, 0, 0), strict=True)]
    return [geometry, _in_groups(slots[0], problem.conv.groups), *slots[1:]]


def _forward(schedule: Schedule, problem: ConvolutionBase, layout: Layout | None) -> None:
    """Without a layout it takes the one that oneDNN prefers in training, which is blocked."""
    names = [name for name in ("w", "x", "y", "side_input") if name in problem.operands]
    geometry, w, x, y, *sides = _operands(schedule, problem, *names)
    bias, result = schedule.get("bias"), packed(y, layout).spec if layout else None
    post_ops, initial = products.epilogue(problem, sides[0] if sides else None, result)
    kind = Propagation.FORWARD_INFERENCE if layout else Propagation.FORWARD_TRAINING
    source, target = _image(schedule, x, layout), _image(schedule, y, layout)
    arguments = source, schedule.any(w), bias and packed(bias), target, *geometry
    description = schedule.describe(
        "convolution_forward", kind, _DIRECT, *arguments, post_ops=post_ops
    )
    # Without VNNI, oneDNN halves the filters so that its 16-bit sums cannot saturate.
    if x.dtype == "int8" and not any(isa in description.implementation for isa in ("vnni", "amx")):
        raise UnsupportedError("int8 is inexact on this CPU")
    schedule.run(description, {Arg.SRC: x, Arg.WEIGHTS: w, Arg.BIAS: bias}, {Arg.DST: y}, initial)


def _backward_data(schedule: Schedule, problem: ConvolutionBase, layout: Layout | None) -> None:
    geometry, w, dx, dy = _operands(schedule, problem, "w", "dx", "dy")
    formats = _image(schedule, dx, layout), schedule.any(w), _image(schedule, dy, layout)
    arguments = *formats, *geometry, _hint(schedule, formats, geometry)
    description = schedule.describe("convolution_backward_data", _DIRECT, *arguments)
    schedule.run(description, {Arg.DIFF_DST: dy, Arg.WEIGHTS: w}, {Arg.DIFF_SRC: dx})


def _backward_filter(schedule: Schedule, problem: ConvolutionBase, layout: Layout | None) -> None:
    geometry, dw, x, dy = _operands(schedule, problem, "dw", "x", "dy")
    # The kernels for bfloat16 read past x and in unwritten scratch, and are wrong in 3-D.
    dtype = "float32" if x.dtype == "bfloat16" else x.dtype
    source, weights, gradient = (packed(each, dtype=dtype) for each in (x, dw, dy))
    formats = (
        _image(schedule, source, layout),
        schedule.any(weights),
        _image(schedule, gradient, layout),
    )
    arguments = *formats[:2], None, formats[2], *geometry, _hint(schedule, formats, geometry)
    description = schedule.describe("convolution_backward_weights", _DIRECT, *arguments)
    is_gathered = "1x1" in description.implementation and Feature.STRIDE in problem.features
    if is_gathered and layout == Layout.CHANNELS_LAST and problem.w.shape[1] % _BLOCK:
        raise UnsupportedError("oneDNN would gather whole blocks of channels, past its scratch")
    if _is_one_column(problem) and "_dw" not in description.implementation:
        raise UnsupportedError("NumPy is faster than any but the depthwise kernel")
    schedule.run(description, {Arg.SRC: x, Arg.DIFF_DST: dy}, {Arg.DIFF_WEIGHTS: dw})


def _hint(schedule: Schedule, formats: Sequence[Any], geometry: list[Any]) -> Description:
    """A backward pass is described together with its forward pass."""
    arguments = Propagation.FORWARD_TRAINING, _DIRECT, *formats[:2], None, formats[2], *geometry
    return schedule.describe("convolution_forward", *arguments)


_DIRECTIONS = {
    "forward": _forward,
    "backward_data": _backward_data,
    "backward_filter": _backward_filter,
}


def _pointwise(schedule: Schedule, problem: ConvolutionBase) -> None:
    """A 1 x 1 convolution in channels-last. Unlike a convolution, a product takes plain filters."""

    def matrix(name: str) -> Slot:
        slot = schedule[name].permute((0, *range(2, problem.x.rank), 1))
        return schedule.reshaped(slot, (-1, slot.shape[-1]), may_copy=name in problem.input_names)

    if problem.kind == "forward":
        products.multiply_rows(schedule, problem, matrix("w"), 1)
    elif problem.kind == "backward_data":
        products.multiply(schedule, matrix("dy"), matrix("w"), matrix("dx"))
    else:
        products.multiply(schedule, matrix("dy").permute((1, 0)), matrix("x"), matrix("dw"))


def _routes(problem: ConvolutionBase) -> dict[str, Callable[[Schedule, Any], None]]:
    """By name, the fastest first."""
    direction = _DIRECTIONS[problem.kind]
    routes: dict[str, Callable[[Schedule, Any], None]] = {
        "onednn_channels_last": partial(direction, layout=Layout.CHANNELS_LAST),
        "onednn_blocked": partial(direction, layout=None),
    }
    taps, channels = math.prod(problem.w.shape[2:]), problem.w.shape[1]
    is_pointwise = taps == 1 and problem.features.isdisjoint(_WINDOWS) and problem.dtype != "int8"
    is_one_position = problem.x.size == math.prod(problem.x.shape[:2])  # it has both layouts
    if is_one_position or Layout.CHANNELS_LAST in (problem.x.layout, problem.y.layout):
        return {"onednn_matmul": _pointwise, **routes} if is_pointwise else routes
    if is_pointwise and Feature.ACTIVATION not in problem.features:  # that would be a scalar loop
        return {"onednn_channels_first": partial(direction, layout=Layout.CHANNELS_FIRST), **routes}
    # Reorders to blocks of channels are cheaper, which only a deep forward pass makes up for.
    is_deep = problem.kind == "forward" and taps > 1 and channels >= _BLOCK
    return routes if is_deep else dict(reversed(routes.items()))


def runners(library: OneDnn, problem: ConvolutionBase) -> Iterator[Runner]:
    is_exact = problem.y.dtype == "int32" and math.prod(problem.w.shape[1:]) <= _EXACT_INT8_TERMS
    handles = _HANDLES | {Feature.INTEGER} if is_exact else _HANDLES
    packs, traits = "w" if "w" in problem.input_names else None, products.traits_of(problem)
    for name, write in _routes(problem).items():
        yield from offer(library, name, problem, write, handles, packs=packs, traits=traits)


def _transposed(schedule: Schedule, problem: TransposedConvolutionProblem) -> None:
    x, y, bias = schedule["x"], schedule["y"], schedule.get("bias")
    w = _in_groups(schedule["w"], problem.conv.groups)
    order, first = list(range(w.ndim)), w.ndim - x.ndim
    order[first : first + 2] = first + 1, first
    w = w.permute(order)
    stride, gaps, before, _ = _geometry(problem)
    axes = zip(x.shape[2:], y.shape[2:], problem.w.shape[2:], stride, gaps, before, strict=True)
    after = [(n - 1) * s + (taps - 1) * (gap + 1) + 1 - pad - m for n, m, taps, s, gap, pad in axes]
    if min(after) < 0:
        raise UnsupportedError("the output padding exceeds the padding")
    source, target = (_image(schedule, each, Layout.CHANNELS_LAST) for each in (x, y))
    description = schedule.describe(
        "deconvolution_forward",
        Propagation.FORWARD_INFERENCE,
        Algorithm.DECONVOLUTION_DIRECT,
        *(source, schedule.any(w), bias and packed(bias), target, stride, gaps, before, after),
        post_ops=products.epilogue(problem, None, None).post_ops,
    )
    schedule.run(description, {Arg.SRC: x, Arg.WEIGHTS: w, Arg.BIAS: bias}, {Arg.DST: y})


def transposed_runners(library: OneDnn, problem: TransposedConvolutionProblem) -> Iterator[Runner]:
    if problem.output_names == ("y",):
        traits = products.traits_of(problem)
        yield from offer(
            library, "onednn", problem, _transposed, _HANDLES, packs="w", traits=traits
        )
