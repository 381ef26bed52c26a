"""The small tensor operations: copies, fills and elementwise arithmetic."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Unpack

import attrs
import numpy

from dnnbackend.arguments import as_choice, as_finite, as_real
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.locks import cached_property
from dnnbackend.ops.features import BASE_FEATURES, Feature
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import PointwiseProblem, Problem, refuse_others, required, scaled_names
from dnnbackend.runtime.dtypes import DTYPES, fill_value
from dnnbackend.runtime.spec import Layout, TensorSpec
from dnnbackend.runtime.tensor import Tensor


class ElementwiseOperation(StrEnum):
    """What `elementwise` does with each pair of elements."""

    ADD = "add"
    MULTIPLY = "multiply"
    MIN = "min"
    MAX = "max"
    SUBTRACT = "subtract"
    DIVIDE = "divide"


NUMBER = "number"  # the feature, and the launch value, of an operand that is a number
_OPERATION_FEATURES = ElementwiseOperation.SUBTRACT, ElementwiseOperation.DIVIDE
WITH_ANY_ARITHMETIC = BASE_FEATURES.union([NUMBER, *_OPERATION_FEATURES])
_NUMBER_TYPES = int, float, numpy.generic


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

    def own_features(self) -> Mapping[Any, bool]:
        operations = {each: each == self.operation for each in _OPERATION_FEATURES}
        return {Feature.BROADCAST: self.a.shape != self.b.shape, **operations}


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ElementwiseNumberProblem(ElementwiseProblem):
    """The operand `replaced`, "a" or "b", has no axes and no tensor: it is `call.number`."""

    VALUES = (NUMBER,)

    replaced: str

    @cached_property
    def operands(self) -> Mapping[str, TensorSpec]:
        specs = {"a": self.a, "b": self.b, "y": self.y}
        return {name: spec for name, spec in specs.items() if name != self.replaced}

    def own_features(self) -> Mapping[str, bool]:
        return {**super().own_features(), Feature.BROADCAST: False, NUMBER: True}

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return scales_and_number(self, given)

    def sample_values(self) -> dict[str, Any]:
        return {**super().sample_values(), NUMBER: 0.5}


def scales_and_number(problem: Problem, given: Mapping[str, Any]) -> dict[str, Any]:
    """The launch values of a problem with a number for an operand."""
    if NUMBER not in given:
        raise InvalidArgumentError(f"{NUMBER} is missing: the problem was stated with one")
    scales = {name: value for name, value in given.items() if name != NUMBER}
    return {**Problem.launch_values(problem, scales), NUMBER: as_real(NUMBER, given[NUMBER])}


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
    replaced: str | None = None,
) -> ElementwiseProblem:
    operation = as_choice("operation", operation, ElementwiseOperation)
    if replaced:
        x = required("b", b) if replaced == "a" else required("a", a)
        number = TensorSpec((), x.dtype)
        a, b = (number, x) if replaced == "a" else (x, number)
        return ElementwiseNumberProblem(
            a=a, b=b, y=x.like(), operation=operation, scaled=scaled, replaced=replaced
        )
    a = required("a", a)
    b = required("b", b, [a.dtype])
    try:
        shape = numpy.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise InvalidArgumentError(f"a {a.shape} and b {b.shape} do not broadcast") from None
    y = (b if b.shape == shape != a.shape else a).like(shape)
    return ElementwiseProblem(a=a, b=b, y=y, operation=operation, scaled=scaled)


def pack_pair(
    operation: ElementwiseOperation | str, a: Operand, b: Operand, a_scale: float, b_scale: float
) -> tuple[tuple[Operand, Operand], tuple[Any, ...], dict[str, float]]:
    """The inputs, settings and launch values of an elementwise call. A number takes its scale."""
    values = {"a_scale": as_finite("a_scale", a_scale), "b_scale": as_finite("b_scale", b_scale)}
    if not (isinstance(a, _NUMBER_TYPES) or isinstance(b, _NUMBER_TYPES)):
        return (a, b), (operation, scaled_names(values)), values
    if isinstance(a, _NUMBER_TYPES) and isinstance(b, _NUMBER_TYPES):
        raise InvalidArgumentError("a and b are both numbers; one must be a tensor")
    is_first = isinstance(a, _NUMBER_TYPES)
    name, given, inputs = ("a", a, (None, b)) if is_first else ("b", b, (a, None))
    number = as_real(name, given.item() if isinstance(given, numpy.generic) else given)
    number *= values.pop(f"{name}_scale")
    return inputs, (operation, scaled_names(values), name), {**values, NUMBER: number}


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
            operation: "add", "subtract", "multiply", "divide", "min" or "max".
            a: A float tensor, which may also be `out`; or a number, which may be infinite.
            b: Likewise, in the same type. Only one of the two may be a number.
            a_scale: Multiplies `a`.
            b_scale: Multiplies `b`.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, in the broadcast shape.

        Raises:
            InvalidArgumentError: The types differ, or the shapes do not broadcast.
            UnsupportedError: This backend cannot run the call.
        """
        inputs, settings, values = pack_pair(operation, a, b, a_scale, b_scale)
        return self.run_operation(ELEMENTWISE, inputs, settings, values, options)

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
        features=(NUMBER, *_OPERATION_FEATURES),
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
