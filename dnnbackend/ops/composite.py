"""Operations that the core builds from others, so that no backend has to supply them."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import attrs

from dnnbackend.arguments import as_instance, as_int, as_real
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.locks import cached_property
from dnnbackend.ops.batch_norm import parameter_dtype
from dnnbackend.ops.convolution import ConvolutionDescriptor, ResolvedConvolution, convolve
from dnnbackend.ops.matmul import matmul
from dnnbackend.ops.problem import (
    Problem,
    Signature,
    check_image,
    check_operand,
    refuse_others,
    required,
    signature,
)
from dnnbackend.ops.window import Pads, as_amounts, padded_sizes, pairs
from dnnbackend.runtime.dtypes import DTYPES, int8, int16
from dnnbackend.runtime.spec import TensorSpec

QUANTIZED = (int8, int16)


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class CompositeProblem(Problem):
    FAMILY = "composite"

    y: TensorSpec

    @property
    def batched(self) -> tuple[str, ...]:
        return ()  # the steps that it is built from are sliced instead


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class BiasAddProblem(CompositeProblem):
    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "forward": signature("bias_add", "x bias", "y", reusable="x")
    }
    PARAMETERS = ("bias",)

    x: TensorSpec
    bias: TensorSpec


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class BorderProblem(CompositeProblem):
    """Adds `amounts` to the spatial axes, filled with `call.value`, or cuts them off."""

    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "pad": signature("pad", "x", "y"),
        "slice": signature("slice", "x", "y"),
    }
    VALUES = ("value",)

    x: TensorSpec
    amounts: Pads

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        refuse_others(self, given, self.VALUES if self.kind == "pad" else ())
        return {"value": as_real("value", given.get("value", 0))}


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ConcatenateProblem(CompositeProblem):
    """Its inputs are named `tensors[0]`, `tensors[1]` and so on."""

    parts: tuple[TensorSpec, ...]
    axis: int

    @cached_property
    def signature(self) -> Signature:
        return signature("concatenate", " ".join(map(part_name, range(len(self.parts)))), "y")

    @cached_property
    def operands(self) -> Mapping[str, TensorSpec]:
        return {**dict(zip(self.signature.inputs, self.parts, strict=True)), "y": self.y}

    @property
    def is_empty(self) -> bool:
        return not self.y.size

    def with_operands(self, specs: Mapping[str, TensorSpec | None], **changes: Any) -> Self:
        *parts, y = (specs.get(name) or spec for name, spec in self.operands.items())
        return attrs.evolve(self, parts=tuple(parts), y=y, **changes)


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class SeparableProblem(CompositeProblem):
    """`conv` describes the depthwise step, which has a group for each channel."""

    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "forward": signature("separable_convolve", "x depthwise pointwise", "y")
    }

    x: TensorSpec
    depthwise: TensorSpec
    pointwise: TensorSpec
    conv: ResolvedConvolution


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class QuantizedProblem(CompositeProblem):
    """A convolution or a matrix product whose weights are `w * scales`, by output channel."""

    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "convolve": signature("convolve_quantized", "x w scales", "y"),
        "matmul": signature("matmul_quantized", "x w scales", "y"),
    }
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
    return f"tensors[{index}]"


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
    if not -first.rank <= as_int("axis", axis, None) < first.rank:
        raise InvalidArgumentError(f"axis {axis} is outside tensors[0], which is {first.shape}")
    axis = int(axis) % first.rank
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
