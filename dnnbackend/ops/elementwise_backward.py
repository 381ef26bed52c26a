"""The gradients of elementwise arithmetic."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Unpack

import attrs

from dnnbackend.ops.features import Feature
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, ImageProblem, check_operand
from dnnbackend.ops.tensor import (
    NUMBER,
    ElementwiseOperation,
    elementwise,
    pack_pair,
    scales_and_number,
)
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor


class ElementwiseGradients(NamedTuple):
    """The gradient of each operand of `elementwise`, or None for a number."""

    da: Tensor | None
    db: Tensor | None


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ElementwiseBackwardProblem(ImageProblem):
    """An operand that is None is `call.number`, and has no gradient.

    The gradients of a lowering's step may be float32 where the inputs have 16 bits.
    """

    FAMILY = "elementwise_backward"
    SCALES = ("a_scale", "b_scale")
    VALUES = (NUMBER,)

    a: TensorSpec | None
    b: TensorSpec | None
    dy: TensorSpec
    da: TensorSpec | None
    db: TensorSpec | None
    operation: ElementwiseOperation

    empty_result = 0.0

    @property
    def has_number(self) -> bool:
        return self.a is None or self.b is None

    @property
    def has_sums(self) -> bool:
        """Whether an operand was broadcast, so that its gradient is a sum."""
        return any(spec.shape != self.dy.shape for spec in self.outputs)

    def own_features(self) -> Mapping[str, bool]:
        return {Feature.BROADCAST: self.has_sums, NUMBER: self.has_number}

    def independent_axes(self) -> Iterator[Axis]:
        for axis, size in enumerate(() if self.has_sums else self.dy.shape):
            yield Axis(size, dict.fromkeys(self.operands, axis))

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if self.has_number:
            return scales_and_number(self, given)
        return {**super().launch_values(given), NUMBER: None}

    def sample_values(self) -> dict[str, Any]:
        return super().sample_values() | ({NUMBER: 0.5} if self.has_number else {})

    @property
    def flops(self) -> int:
        return self.dy.size * len(self.outputs)


def elementwise_backward(
    a: TensorSpec | None,
    b: TensorSpec | None,
    dy: TensorSpec | None,
    operation: ElementwiseOperation | str,
    scaled: frozenset[str],
    replaced: str | None = None,
) -> ElementwiseBackwardProblem:
    forward = elementwise(a, b, operation, scaled, replaced)
    dy = check_operand("dy", dy, forward.y.shape, forward.dtype)
    da, db = (x and (dy if x.shape == dy.shape else x).like() for x in (a, b))
    return ElementwiseBackwardProblem(
        kind="backward", a=a, b=b, dy=dy, da=da, db=db, operation=forward.operation, scaled=scaled
    )


class ElementwiseBackwardMethods(Methods):
    def elementwise_backward(
        self,
        operation: ElementwiseOperation | str,
        a: Operand,
        b: Operand,
        dy: Operand,
        *,
        a_scale: float = 1.0,
        b_scale: float = 1.0,
        **options: Unpack[Options],
    ) -> ElementwiseGradients:
        """The gradients of `elementwise`. Operands that tie for "min" or "max" get half each.

        Args:
            operation: The forward pass's.
            a: Its first operand.
            b: Its second.
            dy: The gradient of its result.
            a_scale: The forward pass's.
            b_scale: Likewise.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `da` and `db`, each summed over the axes along which its operand was broadcast. That
            of a number is None.

        Raises:
            InvalidArgumentError: The types differ, or the shapes do not fit each other.
            UnsupportedError: This backend cannot run the call.
        """
        inputs, settings, values = pack_pair(operation, a, b, a_scale, b_scale)
        return self.run_operation(ELEMENTWISE_BACKWARD, (*inputs, dy), settings, values, options)


ELEMENTWISE_BACKWARD = register_operation(
    Operation(
        "elementwise_backward",
        ElementwiseBackwardProblem,
        elementwise_backward,
        ElementwiseBackwardMethods.elementwise_backward,
        inputs="a b dy",
        outputs="da db",
        result=ElementwiseGradients,
        kinds="backward",
        features=(NUMBER,),
    )
)
