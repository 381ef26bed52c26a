"""Convolution in its three directions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Unpack

import attrs

from dnnbackend.arguments import (
    as_flag,
    as_instance,
    as_int,
    as_ints,
    checked,
    entries,
    is_sequence,
)
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.features import Feature
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, ImageProblem, check_image, check_operand, required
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
from dnnbackend.runtime.tensor import Tensor


@attrs.frozen(cache_hash=True)
class ConvolutionDescriptor:
    """The geometry of a convolution.

    Args:
        padding: An int; an int or `(before, after)` for each spatial axis; "same"; or "valid".
        stride: An int, or one for each spatial axis.
        dilation: Likewise.
        groups: The channels and the filters are split into this many separate convolutions.
        flip_filter: Whether to compute true convolution, rather than cross-correlation.

    Raises:
        InvalidArgumentError: A setting has the wrong type, or is out of range.
    """

    padding: Padding = checked(as_padding, default=0)
    stride: PerAxis = checked(as_per_axis, default=1)
    dilation: PerAxis = checked(as_per_axis, default=1)
    groups: int = checked(as_int, 1, default=1)
    flip_filter: bool = checked(as_flag, default=False)

    def output_shape(self, x_shape: Shape, w_shape: Shape) -> Shape:
        """The shape of `y`. Raises `InvalidArgumentError` if the shapes do not fit."""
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
class ConvolutionBase(ImageProblem):
    """What plain and fused convolution have in common."""

    x: TensorSpec
    w: TensorSpec
    y: TensorSpec
    conv: ResolvedConvolution

    empty_result = 0.0

    def own_features(self) -> Mapping[Any, bool]:
        return {
            **window_features(self.conv.padding, self.conv.stride),
            Feature.DILATION: any(gap > 1 for gap in self.conv.dilation),
            Feature.GROUPS: self.conv.groups > 1,
            Feature.FLIP: self.conv.flip_filter,
        }

    def independent_axes(self) -> Iterator[Axis]:
        """The batch; then the groups, or else the channels that this direction does not sum."""
        filters = [name for name in self.operands if name in ("w", "dw")]
        inputs = [name for name in self.operands if name in ("x", "dx")]
        outputs = [name for name in self.images if name not in filters + inputs]
        summed = ("dw",) if "dw" in filters else ()
        yield Axis(self.x.shape[0], dict.fromkeys(inputs + outputs, 0), summed)

        by_channel = dict.fromkeys(inputs, 1)
        by_filter = {name: int(name in outputs) for name in self.operands if name not in inputs}
        if self.conv.groups > 1:
            yield Axis(self.conv.groups, by_channel | by_filter)
            return
        if self.kind != "backward_data":
            yield Axis(self.y.shape[1], by_filter)
        if self.kind != "forward":
            yield Axis(self.x.shape[1], by_channel | dict.fromkeys(filters, 1))

    @property
    def flops(self) -> int:
        return 2 * self.y.size * math.prod(self.w.shape[1:])


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ConvolutionProblem(ConvolutionBase):
    """In every direction, `x`, `w` and `y` describe those tensors or their gradients."""

    FAMILY = "convolution"
    FIELDS: ClassVar[dict[str, str]] = {"dx": "x", "dw": "w", "dy": "y"}

    accumulate: bool = False

    @property
    def updated(self) -> tuple[str, ...]:
        return ("dw",) if self.accumulate else ()

    def own_features(self) -> Mapping[Any, bool]:
        return {**super().own_features(), Feature.ACCUMULATE: self.accumulate}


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


def _hashable(name: str, shape: Any) -> Any:
    return entries(name, shape) if is_sequence(shape) else shape


class ConvolutionMethods(Methods):
    def convolve(
        self, x: Operand, w: Operand, conv: ConvolutionDescriptor, **options: Unpack[Options]
    ) -> Tensor:
        """Convolves a batch with filters.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            w: The filters, `(K, C/groups, *window)`, in the same type.
            conv: The padding, stride, dilation and groups.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(N, K, *spatial)`, in the type and layout of `x`. int8 gives int32.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other or `conv`.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(CONVOLVE, (x, w), (conv,), None, options)

    def convolve_backward_data(
        self,
        dy: Operand,
        w: Operand,
        conv: ConvolutionDescriptor,
        x_shape: Sequence[int],
        **options: Unpack[Options],
    ) -> Tensor:
        """The gradient of `convolve` with respect to `x`. See also `convolve_transposed`.

        Args:
            dy: The gradient of the output, `(N, K, *spatial)`.
            w: The filters, `(K, C/groups, *window)`, in the same type.
            conv: The padding, stride, dilation and groups.
            x_shape: The shape of the forward pass's input.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, in the type and layout of `dy`.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other or `conv`.
            UnsupportedError: This backend cannot run the call.
        """
        settings = conv, _hashable("x_shape", x_shape)
        return self.run_operation(CONVOLVE_BACKWARD_DATA, (dy, w), settings, None, options)

    def convolve_backward_filter(
        self,
        x: Operand,
        dy: Operand,
        conv: ConvolutionDescriptor,
        w_shape: Sequence[int],
        *,
        accumulate: bool = False,
        **options: Unpack[Options],
    ) -> Tensor:
        """The gradient of `convolve` with respect to `w`.

        Args:
            x: The forward pass's input.
            dy: The gradient of the output, `(N, K, *spatial)`.
            conv: The padding, stride, dilation and groups.
            w_shape: The shape of the filters, `(K, C/groups, *window)`.
            accumulate: Whether to add the result to `out`, which must then be given.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dw`, in the type and layout of `dy`.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other or `conv`.
            UnsupportedError: This backend cannot run the call.
        """
        settings = conv, _hashable("w_shape", w_shape), accumulate
        return self.run_operation(CONVOLVE_BACKWARD_FILTER, (x, dy), settings, None, options)


CONVOLVE = register_operation(
    Operation(
        "convolve",
        ConvolutionProblem,
        convolve,
        ConvolutionMethods.convolve,
        inputs="x w",
        outputs="y",
        dtypes=(*FLOATS, int8),
    )
)
CONVOLVE_BACKWARD_DATA = register_operation(
    Operation(
        "convolve_backward_data",
        ConvolutionProblem,
        convolve_backward_data,
        ConvolutionMethods.convolve_backward_data,
        inputs="dy w",
        outputs="dx",
        kinds="backward_data",
    )
)
CONVOLVE_BACKWARD_FILTER = register_operation(
    Operation(
        "convolve_backward_filter",
        ConvolutionProblem,
        convolve_backward_filter,
        ConvolutionMethods.convolve_backward_filter,
        inputs="x dy",
        outputs="dw",
        kinds="backward_filter",
    )
)
