"""Borders on the spatial axes: adding them, their gradient, and cutting them off."""

import math
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, Unpack

import attrs

from dnnbackend.arguments import as_choice, as_real
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops import composite
from dnnbackend.ops.composite import BorderProblem, slice_
from dnnbackend.ops.features import WITH_ANY_TYPE
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, check_image, refuse_others, required
from dnnbackend.ops.window import Padding, Pads, as_amounts, pairs
from dnnbackend.runtime.dtypes import DTYPES
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor


class PadMode(StrEnum):
    """What `pad` puts in the border."""

    CONSTANT = "constant"
    REFLECT = "reflect"  # the mirror image, without the edge itself
    REPLICATE = "replicate"  # the edge
    CIRCULAR = "circular"  # the other end


MODE_FEATURES: frozenset[str] = frozenset(PadMode) - {PadMode.CONSTANT}
WITH_ANY_BORDER = WITH_ANY_TYPE | MODE_FEATURES


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class PaddingProblem(BorderProblem):
    """A border that repeats elements of `x`, or the gradient of any border.

    It is a family of its own, so that a hook for constant borders never sees it. In the backward
    pass, the fields `x` and `y` hold `dx` and `dy`.
    """

    FAMILY = "padding"
    FIELDS = {"dx": "x", "dy": "y"}  # noqa: RUF012
    VALUES = ()

    mode: PadMode

    def own_features(self) -> Mapping[str, bool]:
        return {self.mode: self.mode in MODE_FEATURES}

    def independent_axes(self) -> Iterable[Axis]:
        return self.batch_axis(), self.channel_axis()

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        refuse_others(self, given, ())
        return {}


def widest_border(mode: PadMode, size: int) -> float:
    """A border may go over its axis only once."""
    return {PadMode.REFLECT: size - 1, PadMode.CIRCULAR: size}.get(mode, math.inf)


def _check_amounts(amounts: Pads, mode: PadMode, sizes: Shape) -> None:
    for pair, size in zip(amounts, sizes, strict=True):
        if max(pair) > (most := widest_border(mode, size)):
            raise InvalidArgumentError(
                f"padding {amounts} is too wide: {mode} can add at most {most} to an axis of {size}"
            )


def pad(x: TensorSpec | None, padding: Any, mode: PadMode | str) -> BorderProblem:
    mode, plain = as_choice("mode", mode, PadMode), composite.pad(x, padding)
    if mode == PadMode.CONSTANT:
        return plain
    _check_amounts(plain.amounts, mode, plain.x.shape[2:])
    return PaddingProblem(kind="pad", x=plain.x, y=plain.y, amounts=plain.amounts, mode=mode)


def pad_backward(dy: TensorSpec | None, padding: Any, mode: PadMode | str) -> PaddingProblem:
    mode, dy = as_choice("mode", mode, PadMode), required("dy", dy)
    check_image("dy", dy.shape)
    amounts = pairs("padding", as_amounts("padding", padding), dy.rank - 2)
    sizes = tuple(size - sum(pair) for size, pair in zip(dy.shape[2:], amounts, strict=True))
    if min(sizes) < 1:
        raise InvalidArgumentError(f"padding {amounts} leaves nothing of dy {dy.shape}")
    _check_amounts(amounts, mode, sizes)
    dx = dy.like((*dy.shape[:2], *sizes))
    return PaddingProblem(kind="backward", x=dx, y=dy, amounts=amounts, mode=mode)


class PaddingMethods(Methods):
    def pad(
        self,
        x: Operand,
        padding: Padding,
        *,
        mode: PadMode | str = "constant",
        value: float = 0,
        **options: Unpack[Options],
    ) -> Tensor:
        """Adds a border to the spatial axes.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            padding: An int, or an int or `(before, after)` for each spatial axis.
            mode: "constant"; "reflect", where each amount must be less than its axis;
                "replicate"; or "circular", where it may be as much as its axis.
            value: What fills a constant border.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, in the type and layout of `x`.

        Raises:
            InvalidArgumentError: `padding` is negative, or does not fit `x`; or a mode other than
                "constant" is given a `value`.
            UnsupportedError: This backend cannot run the call.
        """
        mode = as_choice("mode", mode, PadMode)
        values = {"value": value} if mode == PadMode.CONSTANT else None
        if not values and as_real("value", value):
            raise InvalidArgumentError(f"value is for the mode constant, not for {mode}")
        return self.run_operation(
            PAD, (x,), (as_amounts("padding", padding), mode), values, options
        )

    def pad_backward(
        self,
        dy: Operand,
        padding: Padding,
        *,
        mode: PadMode | str = "constant",
        **options: Unpack[Options],
    ) -> Tensor:
        """The gradient of `pad`. Each element of `x` gets the sum over its copies.

        Args:
            dy: The gradient of the padded tensor.
            padding: The forward pass's.
            mode: Likewise.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, in the type and layout of `dy`.

        Raises:
            InvalidArgumentError: `padding` is negative, or does not fit `dy`.
            UnsupportedError: This backend cannot run the call.
        """
        settings = as_amounts("padding", padding), mode
        return self.run_operation(PAD_BACKWARD, (dy,), settings, None, options)

    def slice(self, x: Operand, trim: Padding, **options: Unpack[Options]) -> Tensor:
        """A copy without a border on the spatial axes.

        Args:
            x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
            trim: An int, or an int or `(before, after)` for each spatial axis.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, in the type and layout of `x`.

        Raises:
            InvalidArgumentError: `trim` is negative, or leaves nothing of `x`.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(SLICE, (x,), (as_amounts("trim", trim),), None, options)


PAD = register_operation(
    Operation(
        "pad",
        BorderProblem,
        pad,
        PaddingMethods.pad,
        inputs="x",
        outputs="y",
        kinds="pad",
        dtypes=DTYPES,
        features=MODE_FEATURES,
    )
)
PAD_BACKWARD = register_operation(
    Operation(
        "pad_backward",
        PaddingProblem,
        pad_backward,
        PaddingMethods.pad_backward,
        inputs="dy",
        outputs="dx",
        kinds="backward",
        features=MODE_FEATURES,
    )
)
SLICE = register_operation(
    Operation(
        "slice",
        BorderProblem,
        slice_,
        PaddingMethods.slice,
        inputs="x",
        outputs="y",
        kinds="slice",
        dtypes=DTYPES,
    )
)
