"""The small tensor operations: copies, fills and elementwise arithmetic."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, ClassVar

import attrs
import numpy

from dnnbackend.arguments import as_choice, as_real
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.problem import Feature, Problem, Signature, refuse_others, required, signature
from dnnbackend.runtime.dtypes import DTYPES
from dnnbackend.runtime.spec import Layout, TensorSpec


class ElementwiseOperation(StrEnum):
    ADD = "add"
    MULTIPLY = "multiply"
    MIN = "min"
    MAX = "max"


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class TransformProblem(Problem):
    """`y = scale * x`, between any strides and types."""

    FAMILY = "transform"
    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "forward": signature("transform", "x", "y", reusable="x")
    }
    SCALES = ("scale",)

    x: TensorSpec
    y: TensorSpec


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class FillProblem(Problem):
    """Sets every element of `y` to the launch value `value`."""

    FAMILY = "fill"
    SIGNATURES: ClassVar[dict[str, Signature]] = {"forward": signature("fill", "", "y")}
    VALUES = ("value",)

    y: TensorSpec

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        refuse_others(self, given, self.VALUES)
        return {"value": as_real("value", given.get("value", 0))}


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ElementwiseProblem(Problem):
    """`y = operation(a_scale * a, b_scale * b)`, where `a` and `b` broadcast as in NumPy."""

    FAMILY = "elementwise"
    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "forward": signature("elementwise", "a b", "y", reusable="a b")
    }
    SCALES = ("a_scale", "b_scale")

    a: TensorSpec
    b: TensorSpec
    y: TensorSpec
    operation: ElementwiseOperation

    @property
    def batched(self) -> tuple[str, ...]:
        whole = (self.y.rank, self.y.shape[:1])
        return tuple(name for name, s in self.operands.items() if (s.rank, s.shape[:1]) == whole)

    def _options(self) -> Mapping[Feature, bool]:
        return {Feature.BROADCAST: self.a.shape != self.b.shape}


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
