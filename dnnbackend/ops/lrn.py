"""Local response normalisation."""

from enum import StrEnum
from typing import ClassVar, Self

import attrs

from dnnbackend.arguments import as_choice, as_finite, as_instance, as_int, checked
from dnnbackend.ops.problem import (
    Problem,
    Signature,
    check_image,
    check_operand,
    required,
    signature,
)
from dnnbackend.ops.window import as_distance
from dnnbackend.runtime.spec import TensorSpec


class LrnMode(StrEnum):
    CROSS_CHANNEL = "cross_channel"
    WITHIN_CHANNEL = "within_channel"  # a square in the two spatial axes


@attrs.frozen(cache_hash=True)
class LrnDescriptor:
    """`y = x / (bias + alpha / n * sum of squares) ** beta`, over windows of n elements."""

    size: int = checked(as_distance)
    alpha: float = checked(as_finite, 0, default=1e-4)
    beta: float = checked(as_finite, default=0.75)
    bias: float = checked(as_finite, 0, default=1.0)
    mode: LrnMode | str = checked(as_choice, LrnMode, default="cross_channel")

    @classmethod
    def from_radius(
        cls, radius: int, alpha: float = 1.0, beta: float = 0.5, bias: float = 1.0
    ) -> Self:
        """StreamExecutor's and TensorFlow's form, whose alpha is not divided by the size."""
        size = 2 * as_int("radius", radius) + 1
        return cls(size, as_finite("alpha", alpha, 0) * size, beta, bias)

    @property
    def axes(self) -> tuple[int, ...]:
        return (1,) if self.mode == LrnMode.CROSS_CHANNEL else (2, 3)

    @property
    def reach(self) -> tuple[int, int]:
        """How far a window goes back and forward along each of `axes`."""
        return (self.size - 1) // 2, self.size // 2

    @property
    def weight(self) -> float:
        """What multiplies the sum of squares."""
        return self.alpha / int(self.size ** len(self.axes))


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class LrnProblem(Problem):
    FAMILY = "lrn"
    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "forward": signature("lrn", "x", "y"),
        "backward": signature("lrn_backward", "x y dy", "dx"),
    }

    x: TensorSpec
    y: TensorSpec
    dy: TensorSpec | None = None
    dx: TensorSpec | None = None
    lrn: LrnDescriptor

    @property
    def flops(self) -> int:
        return 2 * self.x.size * int(self.lrn.size ** len(self.lrn.axes))


def lrn(x: TensorSpec | None, descriptor: LrnDescriptor) -> LrnProblem:
    x = required("x", x)
    if as_instance("lrn", descriptor, LrnDescriptor).mode == LrnMode.WITHIN_CHANNEL:
        check_image("x, for within_channel,", x.shape, 4, 4)
    check_image("x", x.shape)
    return LrnProblem(x=x, y=x.like(), lrn=descriptor)


def lrn_backward(
    x: TensorSpec | None, y: TensorSpec | None, dy: TensorSpec | None, descriptor: LrnDescriptor
) -> LrnProblem:
    x = lrn(x, descriptor).x
    y, dy = check_operand("y", y, x.shape, x.dtype), check_operand("dy", dy, x.shape, x.dtype)
    return LrnProblem(kind="backward", x=x, y=y, dy=dy, dx=dy.like(), lrn=descriptor)
