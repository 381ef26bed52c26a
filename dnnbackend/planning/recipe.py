"""The language of lowerings: a list of other problems, over operands and temporaries."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import attrs

from dnnbackend.ops.activation import Activation, ActivationProblem
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.ops.problem import Problem, scaled_names
from dnnbackend.ops.tensor import (
    ElementwiseOperation,
    ElementwiseProblem,
    FillProblem,
    TransformProblem,
)
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor
from dnnbackend.runtime.views import Viewable

if TYPE_CHECKING:
    from dnnbackend.planning.plan import Plan


@attrs.frozen
class Slot(Viewable):
    """A tensor that exists only at launch: `offset` bytes into an operand, or into scratch."""

    source: str
    offset: int
    spec: TensorSpec
    alignment: int

    def _view(self, shape: Shape, strides: Shape | None, byte_offset: int = 0) -> Self:
        aligned = self.spec.aligned and byte_offset % self.alignment == 0
        spec = TensorSpec(shape, self.dtype, strides, aligned)
        return attrs.evolve(self, offset=self.offset + byte_offset, spec=spec)

    def strided(self, sizes: Sequence[int], strides: Sequence[int], start: int = 0) -> Self:
        """Any view from element `start` on, without its axes of size 1."""
        axes = [axis for axis in zip(sizes, strides, strict=True) if axis[0] > 1] or [(1, 1)]
        shape, steps = zip(*axes, strict=True)
        return self._view(shape, steps, start * self.dtype.itemsize)


@attrs.frozen
class Passed:
    """Stands for the outer call's launch value of this name."""

    name: str


Scale = float | Passed


@attrs.frozen
class Step:
    problem: Problem
    slots: Mapping[str, Slot]
    values: Mapping[str, Any]


class Recipe:
    """Collects the steps that together solve `problem`."""

    def __init__(self, problem: Problem, alignment: int, scratch_limit: int | None = None) -> None:
        self.problem = problem
        self.scratch_limit = scratch_limit  # a lowering that can do with less may heed it
        self.operands = {
            name: Slot(name, 0, spec, alignment) for name, spec in problem.operands.items()
        }
        self.steps: list[Step] = []
        self._temporaries = Regions()
        self._alignment = alignment

    def __getitem__(self, name: str) -> Slot:
        return self.operands[name]

    def temporary(self, spec: TensorSpec) -> Slot:
        """Room in scratch for a packed tensor."""
        return Slot("scratch", self._temporaries.add(spec).offset, spec, self._alignment)

    @property
    def temporary_bytes(self) -> int:
        return self._temporaries.nbytes

    def scale(self, name: str) -> Scale:
        return Passed(name) if name in self.problem.scaled else 1.0

    def run(self, problem: Problem, slots: Mapping[str, Slot], **values: Any) -> None:
        """Adds a step. The slots replace the problem's operands, and the values its scales."""
        outputs = [slots[name] for name in problem.output_names]
        inputs = [slot for name, slot in slots.items() if name in problem.signature.reusable]
        # Operands that were the same tensor stay so when both are passed on.
        shared = [self._may_share(output, slot) for output in outputs for slot in inputs]
        problem = problem.with_operands(
            {name: slot.spec for name, slot in slots.items()},
            in_place=any(shared),
            scaled=scaled_names({name: values[name] for name in problem.SCALES}),
        )
        # A lowering of the step passes on all of its values, those that it has no use for too.
        self.steps.append(Step(problem, slots, dict.fromkeys(problem.VALUES) | values))

    def _may_share(self, output: Slot, other: Slot) -> bool:
        outer = self.problem
        reused = output.source == outer.output_names[0] and other.source in outer.signature.reusable
        return output == other or (outer.in_place and reused)

    def rerun(self, slots: Mapping[str, Slot], **changes: Any) -> None:
        """Adds the recipe's own problem as a step, with some operands and fields changed."""
        problem = attrs.evolve(self.problem, **changes)
        values = {name: self.scale(name) for name in problem.SCALES}
        passed = {name: Passed(name) for name in problem.VALUES}
        self.run(problem, {**self.operands, **slots}, **values, **passed)

    def copy(self, x: Slot, y: Slot, scale: Scale = 1.0) -> Slot:
        self.run(TransformProblem(x=x.spec, y=y.spec), {"x": x, "y": y}, scale=scale)
        return y

    def fill(self, y: Slot, value: float | Passed = 0.0) -> Slot:
        self.run(FillProblem(y=y.spec), {"y": y}, value=value)
        return y

    def elementwise(
        self, operation: str, a: Slot, b: Slot, y: Slot, a_scale: Scale = 1.0, b_scale: Scale = 1.0
    ) -> Slot:
        operation = ElementwiseOperation(operation)
        problem = ElementwiseProblem(a=a.spec, b=b.spec, y=y.spec, operation=operation)
        self.run(problem, {"a": a, "b": b, "y": y}, a_scale=a_scale, b_scale=b_scale)
        return y

    def matmul(self, a: Slot, b: Slot, y: Slot) -> Slot:
        self.run(MatmulProblem(a=a.spec, b=b.spec, y=y.spec), {"a": a, "b": b, "y": y})
        return y

    def activate(self, x: Slot, y: Slot, activation: Activation) -> Slot:
        self.run(ActivationProblem(x=x.spec, y=y.spec, activation=activation), {"x": x, "y": y})
        return y

    def scratch_for(self, plans: Sequence[Plan]) -> Callable[[Mapping[str, Any]], int] | None:
        """See `Runner`. A step whose scratch varies is given the outer call's values."""
        if not any(plan.scratch_for for plan in plans):
            return None
        return lambda values: (
            self.temporary_bytes + max(plan.scratch_spec_for(values).nbytes for plan in plans)
        )

    def launch(self, plans: Sequence[Plan]) -> Launch:
        """Runs a plan for each step. They share the scratch that follows the temporaries."""
        bound, shared_offset = [], self.temporary_bytes
        for step, plan in zip(self.steps, plans, strict=True):
            constants = {**plan.blank_call, **step.values}
            passed = [(name, v.name) for name, v in step.values.items() if isinstance(v, Passed)]
            places = [(name, s.source, s.offset, s.spec) for name, s in step.slots.items()]
            bound.append((plan, constants, passed, places))

        def launch(call: Call) -> None:
            outer, scratch = vars(call), call.scratch
            for plan, constants, passed, places in bound:
                inner = {**constants, "stream": call.stream}
                for name, source in passed:
                    inner[name] = outer[source]
                for name, source, offset, spec in places:
                    base = outer[source]
                    inner[name] = Tensor(base.memory, spec, base.pointer + offset)
                if plan.scratch_bytes:
                    spec = plan.scratch_spec_for(inner)
                    inner["scratch"] = Tensor(scratch.memory, spec, scratch.pointer + shared_offset)
                plan.launch(Call(**inner))

        return launch
