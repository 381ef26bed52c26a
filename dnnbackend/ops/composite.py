"""Operations that the core builds from others, so that no backend has to supply them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, Unpack

import attrs

from dnnbackend.arguments import as_axis, as_instance
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.locks import cached_property
from dnnbackend.ops.batch_norm import parameter_dtype
from dnnbackend.ops.convolution import ConvolutionDescriptor, ResolvedConvolution, convolve
from dnnbackend.ops.matmul import matmul
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import (
    Axis,
    ImageProblem,
    Problem,
    check_image,
    check_operand,
    refuse_others,
    required,
)
from dnnbackend.ops.window import Pads, as_amounts, padded_sizes, pairs
from dnnbackend.runtime.dtypes import DTYPES, fill_value, int8, int16
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor

QUANTIZED = (int8, int16)


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class CompositeProblem(ImageProblem):
    FAMILY = "composite"

    y: TensorSpec

    empty_result = 0.0

    def independent_axes(self) -> Iterable[Axis]:
        return ()  # the steps that it is built from are cut instead


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class BiasAddProblem(CompositeProblem):
    PARAMETERS = ("bias",)

    x: TensorSpec
    bias: TensorSpec

    def independent_axes(self) -> Iterable[Axis]:
        return self.batch_axis(), self.channel_axis()


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class BorderProblem(CompositeProblem):
    """Adds `amounts` to the spatial axes, filled with `call.value`, or cuts them off."""

    VALUES: ClassVar[tuple[str, ...]] = ("value",)

    x: TensorSpec
    amounts: Pads

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        refuse_others(self, given, self.VALUES if self.kind == "pad" else ())
        return {"value": fill_value(given.get("value", 0), self.dtype)}


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ConcatenateProblem(CompositeProblem):
    """Its inputs are named `tensors[0]`, `tensors[1]` and so on."""

    parts: tuple[TensorSpec, ...]
    axis: int

    @cached_property
    def operands(self) -> Mapping[str, TensorSpec]:
        return {**{part_name(at): part for at, part in enumerate(self.parts)}, "y": self.y}

    @property
    def is_empty(self) -> bool:
        return not self.y.size

    def with_operands(self, specs: Mapping[str, TensorSpec | None], **changes: Any) -> Self:
        *parts, y = (specs.get(name) or spec for name, spec in self.operands.items())
        return attrs.evolve(self, parts=tuple(parts), y=y, **changes)


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class SeparableProblem(CompositeProblem):
    """`conv` describes the depthwise step, which has a group for each channel."""

    x: TensorSpec
    depthwise: TensorSpec
    pointwise: TensorSpec
    conv: ResolvedConvolution


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class QuantizedProblem(CompositeProblem):
    """A convolution or a matrix product whose weights are `w * scales`, by output channel."""

    PARAMETERS = ("scales",)

    x: TensorSpec
    w: TensorSpec
    scales: TensorSpec
    conv: ResolvedConvolution | None = None

    @property
    def plain(self) -> Problem:
        """The same problem with float weights."""
        if self.conv is None:
            return matmul(self.x, TensorSpec(self.w.shape, self.dtype))
        return convolve(
            self.x, TensorSpec.packed(self.w.shape, self.dtype, self.x.layout), self.conv
        )

    @property
    def scales_shape(self) -> tuple[int, ...]:
        """The shape in which the scales broadcast over the weights."""
        return (1, -1) if self.conv is None else (-1, *[1] * (self.w.rank - 1))

    @property
    def flops(self) -> int:
        return self.plain.flops


def part_name(index: int) -> str:
    return CONCATENATE.input_name(index)


def bias_add(x: TensorSpec | None, bias: TensorSpec | None) -> BiasAddProblem:
    x = required("x", x)
    check_image("x", x.shape, min_rank=2)
    return BiasAddProblem(x=x, bias=check_operand("bias", bias, x.shape[1:2], x.dtype), y=x.like())


def _border(kind: str, name: str, x: TensorSpec | None, given: Any) -> BorderProblem:
    x = required("x", x, DTYPES)
    check_image("x", x.shape)
    amounts, sign = pairs(name, as_amounts(name, given), x.rank - 2), 1 if kind == "pad" else -1
    sizes = padded_sizes(x.shape[2:], tuple((sign * a, sign * b) for a, b in amounts))
    if min(sizes) < 1:
        raise InvalidArgumentError(f"{name} {amounts} leaves nothing of x {x.shape}")
    return BorderProblem(kind=kind, x=x, y=x.like((*x.shape[:2], *sizes)), amounts=amounts)


def pad(x: TensorSpec | None, padding: Any) -> BorderProblem:
    return _border("pad", "padding", x, padding)


def slice_(x: TensorSpec | None, trim: Any) -> BorderProblem:
    return _border("slice", "trim", x, trim)


def concatenate(*arguments: Any) -> ConcatenateProblem:
    *parts, axis = arguments
    if not parts:
        raise InvalidArgumentError("tensors is empty")
    first = required(part_name(0), parts[0], DTYPES)
    axis = as_axis("axis", axis, part_name(0), first.shape)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for index, part in enumerate(parts):
        own = required(part_name(index), part, [first.dtype]).shape[axis : axis + 1] or (1,)
        check_operand(part_name(index), part, (*before, *own, *after), first.dtype)
    y = first.like((*before, sum(part.shape[axis] for part in parts), *after))
    return ConcatenateProblem(parts=tuple(parts), y=y, axis=axis)


def separable_convolve(
    x: TensorSpec | None,
    depthwise: TensorSpec | None,
    pointwise: TensorSpec | None,
    conv: ConvolutionDescriptor,
) -> SeparableProblem:
    x = required("x", x)
    check_image("x", x.shape)
    depthwise = required("depthwise", depthwise, [x.dtype])
    pointwise = required("pointwise", pointwise, [x.dtype])
    channels = x.shape[1]
    if as_instance("conv", conv, ConvolutionDescriptor).groups not in (1, channels):
        raise InvalidArgumentError(f"conv.groups must be 1 or {channels}, not {conv.groups}")
    if depthwise.rank != x.rank or depthwise.shape[1] != 1 or depthwise.shape[0] % channels:
        raise InvalidArgumentError(
            f"depthwise must be ({channels} * multiplier, 1, *window), not {depthwise.shape}"
        )
    first = convolve(x, depthwise, attrs.evolve(conv, groups=channels))
    filters = pointwise.shape[0] if pointwise.rank and pointwise.size else 1
    check_operand(
        "pointwise", pointwise, (filters, depthwise.shape[0], *[1] * (x.rank - 2)), x.dtype
    )
    y = x.like((x.shape[0], filters, *first.y.shape[2:]))
    return SeparableProblem(x=x, depthwise=depthwise, pointwise=pointwise, y=y, conv=first.conv)


def convolve_quantized(
    x: TensorSpec | None,
    w: TensorSpec | None,
    scales: TensorSpec | None,
    conv: ConvolutionDescriptor,
) -> QuantizedProblem:
    x, w = required("x", x), required("w", w, QUANTIZED)
    plain = convolve(x, w.like(dtype=x.dtype), conv)
    scales = check_operand("scales", scales, w.shape[:1], parameter_dtype(x.dtype))
    return QuantizedProblem(kind="convolve", x=x, w=w, scales=scales, y=plain.y, conv=plain.conv)


def matmul_quantized(
    x: TensorSpec | None, w: TensorSpec | None, scales: TensorSpec | None
) -> QuantizedProblem:
    x, w = required("x", x), required("w", w, QUANTIZED)
    if w.rank != 2 or x.rank < 2 or x.shape[-1] != w.shape[0]:
        raise InvalidArgumentError(
            f"x must be (..., M, K) and w (K, N), not {x.shape} and {w.shape}"
        )
    scales = check_operand("scales", scales, w.shape[1:], parameter_dtype(x.dtype))
    y = matmul(x, w.like(dtype=x.dtype)).y
    return QuantizedProblem(kind="matmul", x=x, w=w, scales=scales, y=y)


class CompositeMethods(Methods):
    def bias_add(self, x: Operand, bias: Operand, **options: Unpack[Options]) -> Tensor:
        """Adds `bias[c]` to every element of channel `c`.

        Args:
            x: `(N, C, *spatial)`, with 2 to 5 axes. It may also be `out`.
            bias: `(C,)`, in the same type.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, in the shape, type and layout of `x`.

        Raises:
            InvalidArgumentError: `bias` does not fit `x`.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(BIAS_ADD, (x, bias), (), None, options)

    def separable_convolve(
        self,
        x: Operand,
        depthwise: Operand,
        pointwise: Operand,
        conv: ConvolutionDescriptor,
        **options: Unpack[Options],
    ) -> Tensor:
        """A depthwise convolution, and then a 1 x 1 convolution.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            depthwise: The first filters, `(C * multiplier, 1, *window)`.
            pointwise: The second, `(K, C * multiplier, 1, ...)`.
            conv: The padding, stride and dilation of the depthwise step.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(N, K, *spatial)`, in the type and layout of `x`.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other or `conv`.
            UnsupportedError: This backend cannot run the call.
        """
        inputs = x, depthwise, pointwise
        return self.run_operation(SEPARABLE_CONVOLVE, inputs, (conv,), None, options)

    def convolve_quantized(
        self,
        x: Operand,
        w: Operand,
        scales: Operand,
        conv: ConvolutionDescriptor,
        **options: Unpack[Options],
    ) -> Tensor:
        """Convolves float data with quantized filters.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            w: int8 or int16 filters, `(K, C/groups, *window)`.
            scales: `(K,)`, what multiplies each filter. float32, or float64 for float64 data.
            conv: The padding, stride, dilation and groups.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(N, K, *spatial)`, in the type and layout of `x`.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other or `conv`.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(CONVOLVE_QUANTIZED, (x, w, scales), (conv,), None, options)

    def matmul_quantized(
        self, x: Operand, w: Operand, scales: Operand, **options: Unpack[Options]
    ) -> Tensor:
        """`x @ w` for float data and quantized weights.

        Args:
            x: `(..., M, K)`.
            w: int8 or int16 weights, `(K, N)`.
            scales: `(N,)`, what multiplies each column. float32, or float64 for float64 data.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(..., M, N)`, in the type of `x`.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(MATMUL_QUANTIZED, (x, w, scales), (), None, options)

    def concatenate(
        self, tensors: Sequence[Operand], axis: int = 1, **options: Unpack[Options]
    ) -> Tensor:
        """Joins tensors along one axis.

        Args:
            tensors: A list or tuple of tensors, which agree in type and in every other axis.
            axis: By default the channels. A negative one counts from the end.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, in the type and layout of the first tensor.

        Raises:
            InvalidArgumentError: The tensors do not agree, or `axis` is out of range.
            UnsupportedError: This backend cannot run the call.
        """
        if not isinstance(tensors, list | tuple):
            raise InvalidArgumentError(f"tensors must be a list, not {type(tensors).__name__}")
        return self.run_operation(CONCATENATE, tensors, (axis,), None, options)


BIAS_ADD = register_operation(
    Operation(
        "bias_add",
        BiasAddProblem,
        bias_add,
        CompositeMethods.bias_add,
        inputs="x bias",
        outputs="y",
        reusable="x",
    )
)
SEPARABLE_CONVOLVE = register_operation(
    Operation(
        "separable_convolve",
        SeparableProblem,
        separable_convolve,
        CompositeMethods.separable_convolve,
        inputs="x depthwise pointwise",
        outputs="y",
    )
)
CONVOLVE_QUANTIZED = register_operation(
    Operation(
        "convolve_quantized",
        QuantizedProblem,
        convolve_quantized,
        CompositeMethods.convolve_quantized,
        inputs="x w scales",
        outputs="y",
        kinds="convolve",
    )
)
MATMUL_QUANTIZED = register_operation(
    Operation(
        "matmul_quantized",
        QuantizedProblem,
        matmul_quantized,
        CompositeMethods.matmul_quantized,
        inputs="x w scales",
        outputs="y",
        kinds="matmul",
    )
)
CONCATENATE = register_operation(
    Operation(
        "concatenate",
        ConcatenateProblem,
        concatenate,
        CompositeMethods.concatenate,
        variadic="tensors",
        outputs="y",
        dtypes=DTYPES,
    )
)
