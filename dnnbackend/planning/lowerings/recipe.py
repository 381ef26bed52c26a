"""How a lowering writes down its steps."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.locks import cached_property
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.lowerings.writer import Scale as Scale
from dnnbackend.planning.lowerings.writer import StepWriter
from dnnbackend.planning.placement import Placement, place
from dnnbackend.planning.steps import Passed, Slot


class Recipe(StepWriter):
    """Collects the steps that together solve a problem. Nothing runs while it is built.

    `recipe[name]` is the `Slot` of one of the problem's operands. The methods that add a step
    return its output slot. They do not validate it, so the lowering must get its shapes right.
    """

    def __init__(
        self,
        problem: Problem,
        alignment: int,
        scratch_limit: int | None = None,
        is_offered: Callable[[Problem], bool] = lambda step: False,
    ) -> None:
        super().__init__(alignment)
        self.problem = problem
        self.scratch_limit = scratch_limit  # for a lowering that can trade speed for scratch
        self.is_offered = is_offered  # whether the backend has its own runner for a step
        self.operands = {
            name: Slot(name, 0, spec, alignment) for name, spec in problem.operands.items()
        }

    def __getitem__(self, name: str) -> Slot:
        return self.operands[name]

    @cached_property
    def placed(self) -> Placement:
        """The finished steps, with their temporaries in scratch."""
        return place(self.steps, {name: spec.nbytes for name, spec in self.temporaries.items()})

    def scale(self, name: str) -> Scale:
        """One of the problem's `SCALES`, to pass on to a step."""
        return Passed(name) if name in self.problem.scaled else 1.0

    def _check_passed(self, value: Passed) -> None:
        if value.name not in self.problem.SCALES + self.problem.VALUES:
            raise InvalidArgumentError(
                f"{self.problem.op.name} has no value {value.name!r} to pass"
            )

    def _may_share(self, output: Slot, other: Slot) -> bool:
        """If the outer call is in place, a step on the same two operands is in place too."""
        outer = self.problem
        reused = output.source == outer.output_names[0] and other.source in outer.op.reusable
        return output == other or (outer.in_place and reused)

    def rerun(self, slots: Mapping[str, Slot], **changes: Any) -> None:
        """Adds the recipe's own problem as a step, with some operands and fields changed."""
        problem = attrs.evolve(self.problem, **changes)
        values = {name: self.scale(name) for name in problem.SCALES}
        passed = {name: Passed(name) for name in problem.VALUES}
        self.run(problem, {**self.operands, **slots}, **values, **passed)
