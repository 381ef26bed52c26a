"""Convolution in its three directions."""

import math
from collections.abc import Mapping
from typing import ClassVar

import attrs

from dnnbackend.arguments import as_flag, as_instance, as_int, as_ints, checked
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.problem import (
    Feature,
    Problem,
    Signature,
    check_image,
    check_operand,
    required,
    signature,
)
from dnnbackend.ops.window import (
    Padding,
    Pads,
    PerAxis,
    as_padding,
    as_per_axis,
    padded_sizes,
    per_axis,
    resolve_padding,
    window_features,
)
from dnnbackend.runtime.dtypes import FLOATS, int8, int32
from dnnbackend.runtime.spec import Shape, TensorSpec


@attrs.frozen(cache_hash=True)
class ConvolutionDescriptor:
    """Cross-correlation, or true convolution with `flip_filter`.

    `padding` is an int, an int or `(before, after)` for each spatial axis, "same" or "valid".
    """

    padding: Padding = checked(as_padding, default=0)
    stride: PerAxis = checked(as_per_axis, default=1)
    dilation: PerAxis = checked(as_per_axis, default=1)
    groups: int = checked(as_int, 1, default=1)
    flip_filter: bool = checked(as_flag, default=False)

    def output_shape(self, x_shape: Shape, w_shape: Shape) -> Shape:
        return _resolve(self, "x", as_ints("x_shape", x_shape), "w", as_ints("w_shape", w_shape))[1]


class ResolvedConvolution(ConvolutionDescriptor):
    """A descriptor as backends see it, with every setting spelled out for each axis."""

    __slots__ = ()
    padding: Pads
    stride: Shape
    dilation: Shape


def filter_reach(window: Shape, dilation: Shape) -> Shape:
    """How many input elements a dilated filter covers along each axis."""
    return tuple((size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True))


def _resolve(
    conv: ConvolutionDescriptor, x_name: str, x: Shape, w_name: str, w: Shape
) -> tuple[ResolvedConvolution, Shape]:
    """Checks that the shapes suit each other, and gives the shape of y."""
    as_instance("conv", conv, ConvolutionDescriptor)
    check_image(x_name, x)
    if len(w) != len(x) or 0 in w:
        raise InvalidArgumentError(
            f"{w_name} must be (K, C/groups, *window), not empty and with as many axes as "
            f"{x_name} {x}, not {w}"
        )
    if x[1] != w[1] * conv.groups:
        raise InvalidArgumentError(
            f"{x_name} {x} has {x[1]} channels, but {w_name} {w} with groups={conv.groups} "
            f"takes {w[1] * conv.groups}"
        )
    if w[0] % conv.groups:
        raise InvalidArgumentError(
            f"{w_name} has {w[0]} filters, which is no multiple of groups={conv.groups}"
        )
    stride = per_axis("stride", conv.stride, len(x) - 2)
    dilation = per_axis("dilation", conv.dilation, len(x) - 2)
    reach = filter_reach(w[2:], dilation)
    pads = resolve_padding(conv.padding, x[2:], reach, stride)
    padded = padded_sizes(x[2:], pads)
    sizes = [(n - r) // s + 1 for n, r, s in zip(padded, reach, stride, strict=True)]
    if min(sizes) < 1:
        raise InvalidArgumentError(
            f"{w_name} covers {reach} with its dilation, more than the padded {x_name}, {padded}"
        )
    resolved = ResolvedConvolution(pads, stride, dilation, conv.groups, conv.flip_filter)
    return resolved, (x[0], w[0], *sizes)


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ConvolutionBase(Problem):
    """What plain and fused convolution have in common."""

    x: TensorSpec
    w: TensorSpec
    y: TensorSpec
    conv: ResolvedConvolution

    def _options(self) -> Mapping[Feature, bool]:
        return {
            **window_features(self.conv.padding, self.conv.stride),
            Feature.DILATION: any(gap > 1 for gap in self.conv.dilation),
            Feature.GROUPS: self.conv.groups > 1,
            Feature.FLIP: self.conv.flip_filter,
        }

    @property
    def batched(self) -> tuple[str, ...]:
        return tuple(name for name in self.images if name not in ("w", "dw"))

    @property
    def flops(self) -> int:
        return 2 * self.y.size * math.prod(self.w.shape[1:])


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ConvolutionProblem(ConvolutionBase):
    """In every direction, `x`, `w` and `y` describe those tensors or their gradients."""

    FAMILY = "convolution"
    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "forward": signature("convolve", "x w", "y"),
        "backward_data": signature("convolve_backward_data", "dy w", "dx"),
        "backward_filter": signature("convolve_backward_filter", "x dy", "dw"),
    }
    FIELDS: ClassVar[dict[str, str]] = {"dx": "x", "dw": "w", "dy": "y"}

    accumulate: bool = False

    @property
    def updated(self) -> tuple[str, ...]:
        return ("dw",) if self.accumulate else ()

    def _options(self) -> Mapping[Feature, bool]:
        return {**super()._options(), Feature.ACCUMULATE: self.accumulate}


def convolve(
    x: TensorSpec | None, w: TensorSpec | None, conv: ConvolutionDescriptor
) -> ConvolutionProblem:
    x = required("x", x, (*FLOATS, int8))
    w = required("w", w, [x.dtype])
    resolved, shape = _resolve(conv, "x", x.shape, "w", w.shape)
    y = x.like(shape, int32 if x.dtype == int8 else x.dtype)
    return ConvolutionProblem(x=x, w=w, y=y, conv=resolved)


def convolve_backward_data(
    dy: TensorSpec | None, w: TensorSpec | None, conv: ConvolutionDescriptor, x_shape: Shape
) -> ConvolutionProblem:
    dy = required("dy", dy)
    w = required("w", w, [dy.dtype])
    x_shape = as_ints("x_shape", x_shape)
    resolved, shape = _resolve(conv, "x_shape", x_shape, "w", w.shape)
    check_operand(f"dy, for x_shape {x_shape},", dy, shape, dy.dtype)
    return ConvolutionProblem(kind="backward_data", x=dy.like(x_shape), w=w, y=dy, conv=resolved)


def convolve_backward_filter(
    x: TensorSpec | None,
    dy: TensorSpec | None,
    conv: ConvolutionDescriptor,
    w_shape: Shape,
    accumulate: bool,
) -> ConvolutionProblem:
    x = required("x", x)
    w_shape, accumulate = as_ints("w_shape", w_shape), as_flag("accumulate", accumulate)
    resolved, shape = _resolve(conv, "x", x.shape, "w_shape", w_shape)
    dy = check_operand("dy", dy, shape, x.dtype)
    return ConvolutionProblem(
        kind="backward_filter", x=x, w=dy.like(w_shape), y=dy, conv=resolved, accumulate=accumulate
    )
