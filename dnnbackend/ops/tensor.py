"""The small tensor operations: copies, fills and elementwise arithmetic."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Unpack

import attrs
import numpy

from dnnbackend.arguments import as_choice, as_finite
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.features import Feature
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import PointwiseProblem, refuse_others, required, scaled_names
from dnnbackend.runtime.dtypes import DTYPES, fill_value
from dnnbackend.runtime.spec import Layout, TensorSpec
from dnnbackend.runtime.tensor import Tensor


class ElementwiseOperation(StrEnum):
    """What `elementwise` does with each pair of elements."""

    ADD = "add"
    MULTIPLY = "multiply"
    MIN = "min"
    MAX = "max"


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class TransformProblem(PointwiseProblem):
    """`y = scale * x`, between any strides and types."""

    FAMILY = "transform"
    SCALES = ("scale",)

    x: TensorSpec
    y: TensorSpec


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class FillProblem(PointwiseProblem):
    """Sets every element of `y` to the launch value `value`."""

    FAMILY = "fill"
    VALUES = ("value",)

    y: TensorSpec

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        refuse_others(self, given, self.VALUES)
        return {"value": fill_value(given.get("value", 0), self.dtype)}


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ElementwiseProblem(PointwiseProblem):
    """`y = operation(a_scale * a, b_scale * b)`, where `a` and `b` broadcast as in NumPy."""

    FAMILY = "elementwise"
    SCALES = ("a_scale", "b_scale")

    a: TensorSpec
    b: TensorSpec
    y: TensorSpec
    operation: ElementwiseOperation

    def own_features(self) -> Mapping[Feature, bool]:
        return {Feature.BROADCAST: self.a.shape != self.b.shape}


def fill(y: TensorSpec) -> FillProblem:
    return FillProblem(y=y)


def transform(
    x: TensorSpec | None, layout: Layout | str | None, dtype: Any, scaled: frozenset[str]
) -> TransformProblem:
    x = required("x", x, DTYPES)
    y = TensorSpec.packed(
        x.shape, x.dtype if dtype is None else dtype, x.layout if layout is None else layout
    )
    return TransformProblem(x=x, y=y, scaled=scaled)


def elementwise(
    a: TensorSpec | None,
    b: TensorSpec | None,
    operation: ElementwiseOperation | str,
    scaled: frozenset[str],
) -> ElementwiseProblem:
    operation = as_choice("operation", operation, ElementwiseOperation)
    a = required("a", a)
    b = required("b", b, [a.dtype])
    try:
        shape = numpy.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise InvalidArgumentError(f"a {a.shape} and b {b.shape} do not broadcast") from None
    y = (b if b.shape == shape != a.shape else a).like(shape)
    return ElementwiseProblem(a=a, b=b, y=y, operation=operation, scaled=scaled)


class TensorMethods(Methods):
    def elementwise(
        self,
        operation: ElementwiseOperation | str,
        a: Operand,
        b: Operand,
        *,
        a_scale: float = 1.0,
        b_scale: float = 1.0,
        **options: Unpack[Options],
    ) -> Tensor:
        """`operation(a_scale * a, b_scale * b)`, where `a` and `b` broadcast as in NumPy.

        Args:
            operation: "add", "multiply", "min" or "max".
            a: A float tensor. It may also be `out`.
            b: Another, in the same type. It may also be `out`.
            a_scale: Multiplies `a`.
            b_scale: Multiplies `b`.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, in the broadcast shape.

        Raises:
            InvalidArgumentError: The types differ, or the shapes do not broadcast.
            UnsupportedError: This backend cannot run the call.
        """
        scales = {
            "a_scale": as_finite("a_scale", a_scale),
            "b_scale": as_finite("b_scale", b_scale),
        }
        settings = operation, scaled_names(scales)
        return self.run_operation(ELEMENTWISE, (a, b), settings, scales, options)

    def transform(
        self,
        x: Operand,
        *,
        layout: Layout | str | None = None,
        dtype: Any = None,
        scale: float = 1.0,
        **options: Unpack[Options],
    ) -> Tensor:
        """A copy of `scale * x`, in another layout or type.

        Args:
            x: A tensor of any type and strides.
            layout: "channels_first" or "channels_last". By default, that of `x`.
            dtype: By default, that of `x`. Conversion to integers rounds and saturates, and to
                bool is `!= 0`.
            scale: Multiplies `x`.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, packed, in the shape of `x`.

        Raises:
            InvalidArgumentError: The layout or type is unknown, or `scale` is not finite.
            UnsupportedError: This backend cannot run the call.
        """
        scales = {"scale": as_finite("scale", scale)}
        settings = layout, dtype, scaled_names(scales)
        return self.run_operation(TRANSFORM, (x,), settings, scales, options)


ELEMENTWISE = register_operation(
    Operation(
        "elementwise",
        ElementwiseProblem,
        elementwise,
        TensorMethods.elementwise,
        inputs="a b",
        outputs="y",
        reusable="a b",
    )
)
TRANSFORM = register_operation(
    Operation(
        "transform",
        TransformProblem,
        transform,
        TensorMethods.transform,
        inputs="x",
        outputs="y",
        dtypes=DTYPES,
        reusable="x",
    )
)
FILL: Operation[Tensor] = register_operation(
    Operation("fill", FillProblem, fill, None, outputs="y", dtypes=DTYPES)
)
