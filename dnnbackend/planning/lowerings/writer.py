"""How lowerings, and the passes over programs, write down steps."""

import itertools
from collections.abc import Mapping
from typing import Any

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.activation import ActivationLike, ActivationProblem, as_activation
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.ops.problem import Problem, scaled_names
from dnnbackend.ops.tensor import NUMBER, TransformProblem, elementwise, fill
from dnnbackend.planning.steps import Passed, Slot, Step
from dnnbackend.runtime.spec import TensorSpec

Scale = float | Passed

_serials = itertools.count()  # so that no two writers name a temporary alike


class StepWriter:
    """Collects steps and their temporaries. A method that adds a step returns its output slot."""

    def __init__(self, alignment: int) -> None:
        self.steps: list[Step] = []
        self.temporaries: dict[str, TensorSpec] = {}
        self._alignment = alignment

    def temporary(self, spec: TensorSpec) -> Slot:
        """Reserves scratch for a packed tensor, from the first step that uses it to the last."""
        name = f"temporary {next(_serials)}"
        self.temporaries[name] = spec
        return Slot(name, 0, spec, self._alignment)

    def run(self, problem: Problem, slots: Mapping[str, Slot], **values: Any) -> None:
        """Adds any problem as a step.

        Args:
            problem: From `describe`. Its operands take the strides of the slots.
            slots: One for each of its operands, by name.
            **values: Its launch values: constants, or `Passed` ones. They default to those that
                were given to `describe`.

        Raises:
            InvalidArgumentError: A slot is missing, or a value is unknown or invalid.
        """
        if missing := problem.operands.keys() - slots.keys():
            raise InvalidArgumentError(f"the step {problem.op.name} has no slot for {min(missing)}")
        values = self._step_values(problem, problem.stated_values | values)
        outputs = [slots[name] for name in problem.output_names]
        inputs = [slots[name] for name in problem.op.reusable if name in slots]
        shared = [self._may_share(output, slot) for output in outputs for slot in inputs]
        problem = problem.with_operands(
            {name: slot.spec for name, slot in slots.items()},
            in_place=any(shared),
            scaled=scaled_names({name: values[name] for name in problem.SCALES}),
        )
        self.steps.append(Step(problem, slots, values))

    def _step_values(self, problem: Problem, given: dict[str, Any]) -> dict[str, Any]:
        """Every launch value of a step, with its constants checked and its defaults filled in."""
        passed = {name: value for name, value in given.items() if isinstance(value, Passed)}
        for value in passed.values():
            self._check_passed(value)
        scales = {name: given.get(name, 1.0) for name in problem.SCALES}
        constants = {n: v for n, v in given.items() if n not in passed and n not in scales}
        if constants or not passed.keys() >= set(problem.VALUES):
            constants = problem.with_operands({}, scaled=frozenset()).launch_values(constants)
        return constants | scales | passed

    def _check_passed(self, value: Passed) -> None:
        raise InvalidArgumentError(f"there is no outer call to pass {value.name!r} from")

    def _may_share(self, output: Slot, other: Slot) -> bool:
        return output == other

    def copy(self, x: Slot, y: Slot, scale: Scale = 1.0) -> Slot:
        """`y = scale * x`, between any strides and types."""
        self.run(TransformProblem(x=x.spec, y=y.spec), {"x": x, "y": y}, scale=scale)
        return y

    def fill(self, y: Slot, value: float | Passed = 0.0) -> Slot:
        """Sets every element of `y`."""
        self.run(fill(y.spec), {"y": y}, value=value)
        return y

    def elementwise(
        self,
        operation: str,
        a: Slot | Scale,
        b: Slot | Scale,
        y: Slot,
        a_scale: Scale = 1.0,
        b_scale: Scale = 1.0,
    ) -> Slot:
        """`y = operation(a_scale * a, b_scale * b)`. `y` may be `a` or `b`.

        One of the two may be a number, or a `Passed` one, with no scale.
        """
        slots = {name: x for name, x in {"a": a, "b": b, "y": y}.items() if isinstance(x, Slot)}
        values = {"a_scale": a_scale, "b_scale": b_scale}
        replaced = None
        for name, x in ("a", a), ("b", b):
            if not isinstance(x, Slot):
                if values[f"{name}_scale"] != 1:
                    raise InvalidArgumentError(f"{name} is a number, so {name}_scale must be 1")
                replaced, values[NUMBER] = name, x
        # Stated on `y` alone, since `run` gives each operand its slot's spec.
        problem = elementwise(y.spec, y.spec, operation, frozenset(), replaced)
        self.run(problem, slots, **values)
        return y

    def matmul(self, a: Slot, b: Slot, y: Slot, accumulate: bool = False) -> Slot:
        """`y = a @ b`, or with `accumulate`, `y += a @ b`."""
        problem = MatmulProblem(a=a.spec, b=b.spec, y=y.spec, accumulate=accumulate)
        self.run(problem, {"a": a, "b": b, "y": y})
        return y

    def activate(self, x: Slot, y: Slot, activation: ActivationLike) -> Slot:
        """`y = activation(x)`. `y` may be `x`."""
        activation = as_activation(activation)
        self.run(ActivationProblem(x=x.spec, y=y.spec, activation=activation), {"x": x, "y": y})
        return y
