"""Pointwise steps that run as one. Only programs state this problem."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import attrs
import numpy

from dnnbackend.locks import cached_property
from dnnbackend.ops.activation import Activation
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, Problem, refuse_others
from dnnbackend.runtime.dtypes import DType, accumulator
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor

COPY, INVERSE_ROOT = "copy", "rsqrt"
NUMBERS = "numbers"


@attrs.frozen(cache_hash=True)
class Link:
    """One value of a formula."""

    function: Activation | str  # or an `ElementwiseOperation`, `COPY` or `INVERSE_ROOT`
    arguments: tuple[str, ...]
    rounding: str | None = None  # the type that a separate step would have stored it in

    def __str__(self) -> str:
        name = self.function.mode if isinstance(self.function, Activation) else self.function
        return f"{name}({', '.join(self.arguments)})"


@attrs.frozen(cache_hash=True)
class Formula:
    """Its inputs are named x0, x1 and so on, its numbers n0, and the values of its links v0."""

    inputs: tuple[str, ...]  # the type of each
    numbers: int
    links: tuple[Link, ...]
    outputs: tuple[str, ...]  # the value that each gets

    @property
    def accumulator(self) -> DType:
        """The type that it is computed in."""
        stored = [*self.inputs, *(link.rounding for link in self.links if link.rounding)]
        return accumulator(*map(numpy.dtype, stored))

    def __str__(self) -> str:
        links = (f"v{at} = {link}" for at, link in enumerate(self.links))
        outputs = (f"y{at} = {value}" for at, value in enumerate(self.outputs))
        return "; ".join([*links, *outputs])


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ChainProblem(Problem):
    """Evaluates a formula for each of one or more independent members.

    `xs`, `ys` and the launch value `numbers` list the first member's, then the second's, and so on.
    All the tensors of one member have the same shape, so an input that is broadcast has strides
    of 0. An output may be the same tensor as an input of its own member.
    """

    FAMILY = "pointwise_chain"
    VALUES = (NUMBERS,)

    formula: Formula
    xs: tuple[TensorSpec, ...]
    ys: tuple[TensorSpec, ...]

    empty_result = 0.0  # never used: an empty step joins no chain

    @property
    def members(self) -> int:
        return len(self.ys) // len(self.formula.outputs)

    def names_of(self, member: int) -> list[str]:
        """A member's operands: its outputs, and then its inputs."""
        outputs, inputs = len(self.formula.outputs), len(self.formula.inputs)
        return [
            *self.output_names[member * outputs : (member + 1) * outputs],
            *self.input_names[member * inputs : (member + 1) * inputs],
        ]

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(f"xs[{at}]" for at in range(len(self.xs)))

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(f"ys[{at}]" for at in range(len(self.ys)))

    @cached_property
    def operands(self) -> Mapping[str, TensorSpec]:
        return dict(zip(self.input_names + self.output_names, self.xs + self.ys, strict=True))

    def with_operands(self, specs: Mapping[str, TensorSpec | None], **changes: Any) -> Self:
        listed = tuple(specs.get(name) or spec for name, spec in self.operands.items())
        return attrs.evolve(self, xs=listed[: len(self.xs)], ys=listed[len(self.xs) :], **changes)

    def independent_axes(self) -> Iterable[Axis]:
        return ()

    def own_features(self) -> Mapping[str, bool]:
        return {self.FAMILY: True}  # so that it never reaches a runner that claims every problem

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        refuse_others(self, given, self.VALUES)
        return {**self.sample_values(), **given}

    def sample_values(self) -> dict[str, Any]:
        return {NUMBERS: (0.5,) * (self.members * self.formula.numbers)}

    def __str__(self) -> str:
        """It shows the first member's operands only."""
        names, outputs = self.names_of(0), len(self.formula.outputs)
        parts = [f"x{at}={self.operands[name]}" for at, name in enumerate(names[outputs:])]
        parts += [f"y{at}={self.operands[name]}" for at, name in enumerate(names[:outputs])]
        others = f", and {self.members - 1} more of that form" if self.members > 1 else ""
        return f"{self.op.name}({self.formula}; {', '.join(parts)}{others})"


POINTWISE_CHAIN: Operation[Tensor] = register_operation(
    Operation(
        "pointwise_chain",
        ChainProblem,
        ChainProblem,
        None,
        inputs="xs",
        outputs="ys",
        features=ChainProblem.FAMILY,
    )
)
