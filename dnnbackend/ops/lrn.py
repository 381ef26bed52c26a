"""Local response normalisation."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Self, Unpack

import attrs

from dnnbackend.arguments import as_choice, as_finite, as_instance, as_int, checked
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, ImageProblem, check_image, check_operand, required
from dnnbackend.ops.window import as_distance
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor


class LrnMode(StrEnum):
    """Where the window of a local response normalisation lies."""

    CROSS_CHANNEL = "cross_channel"
    WITHIN_CHANNEL = "within_channel"  # a square in the two spatial axes


@attrs.frozen(cache_hash=True)
class LrnDescriptor:
    """`y = x / (bias + alpha / n * sum of squares) ** beta`, over windows of n elements.

    Args:
        size: The window's length. n is `size`, or `size ** 2` within a channel.
        alpha: Scales the sum of squares. At least 0.
        beta: The exponent.
        bias: At least 0.
        mode: "cross_channel", or "within_channel" for 4-D data.

    Raises:
        InvalidArgumentError: A setting has the wrong type, or is out of range.
    """

    size: int = checked(as_distance)
    alpha: float = checked(as_finite, 0, default=1e-4)
    beta: float = checked(as_finite, default=0.75)
    bias: float = checked(as_finite, 0, default=1.0)
    mode: LrnMode | str = checked(as_choice, LrnMode, default="cross_channel")

    @classmethod
    def from_radius(
        cls, radius: int, alpha: float = 1.0, beta: float = 0.5, bias: float = 1.0
    ) -> Self:
        """From TensorFlow's form: the size is `2 * radius + 1`, and alpha is not divided by it."""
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
class LrnProblem(ImageProblem):
    FAMILY = "lrn"

    x: TensorSpec
    y: TensorSpec
    dy: TensorSpec | None = None
    dx: TensorSpec | None = None
    lrn: LrnDescriptor

    empty_result = 0.0

    def independent_axes(self) -> Iterator[Axis]:
        yield self.batch_axis()
        if self.lrn.mode == LrnMode.WITHIN_CHANNEL:
            yield self.channel_axis()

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


class LrnMethods(Methods):
    def lrn(self, x: Operand, lrn: LrnDescriptor, **options: Unpack[Options]) -> Tensor:
        """Local response normalisation.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            lrn: The window and the coefficients.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, in the shape, type and layout of `x`.

        Raises:
            InvalidArgumentError: `x` is not a float tensor with the axes that the mode needs.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(LRN, (x,), (lrn,), None, options)

    def lrn_backward(
        self, x: Operand, y: Operand, dy: Operand, lrn: LrnDescriptor, **options: Unpack[Options]
    ) -> Tensor:
        """The gradient of `lrn`.

        Args:
            x: The forward pass's input.
            y: Its result.
            dy: The gradient of `y`.
            lrn: The window and the coefficients.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, in the shape, type and layout of `dy`.

        Raises:
            InvalidArgumentError: The tensors differ in shape or type.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(LRN_BACKWARD, (x, y, dy), (lrn,), None, options)


LRN = register_operation(Operation("lrn", LrnProblem, lrn, LrnMethods.lrn, inputs="x", outputs="y"))
LRN_BACKWARD = register_operation(
    Operation(
        "lrn_backward",
        LrnProblem,
        lrn_backward,
        LrnMethods.lrn_backward,
        inputs="x y dy",
        outputs="dx",
        kinds="backward",
    )
)
