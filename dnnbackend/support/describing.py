"""The interpreter that gives a call's problem, and runs nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dnnbackend.arguments import as_flag
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.methods import NO_OPTIONS, Operand, parse_options
from dnnbackend.ops.operation import Operation, operation_named
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.stating import listed_outputs, state_problem
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.host import HOST
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.support.operations import Operations


class Describer(Operations):
    """Each method returns its `Problem`. A `TensorSpec` may stand in for any tensor."""

    def __init__(self, device: Device, in_place: bool) -> None:
        self._device, self._in_place = device, as_flag("in_place", in_place)

    def _spec(self, name: str, operand: Operand) -> TensorSpec | None:
        if operand is None or isinstance(operand, TensorSpec):
            return operand
        if isinstance(operand, Slot):
            return operand.spec
        return self._device.as_tensor(operand, name).spec

    def run_operation(
        self,
        operation: Operation[Any],
        inputs: Sequence[Operand],
        settings: tuple[Any, ...] = (),
        values: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] = NO_OPTIONS,
    ) -> Any:
        out, *_ = parse_options(operation.name, options)
        named = {operation.input_name(at): each for at, each in enumerate(inputs)}
        specs = tuple(self._spec(name, each) for name, each in named.items())
        outputs = None if out is None else listed_outputs(out)
        out_specs = None if outputs is None else tuple(self._spec("out", each) for each in outputs)
        problem = state_problem(operation, specs, settings, out_specs)

        # Specs are interned, so `is` cannot detect in-place use; only real tensors can.
        target = outputs[0] if outputs and not isinstance(outputs[0], TensorSpec) else None
        reused = target is not None and any(named[name] is target for name in operation.reusable)
        if self._in_place and problem.operands.keys().isdisjoint(operation.reusable):
            raise InvalidArgumentError(f"in_place: {operation.name} has no input to write over")
        problem = problem.with_operands({}, in_place=reused or self._in_place)
        for name, value in (values or {}).items():
            if value is not None and (name not in problem.SCALES or name in problem.scaled):
                problem.stated_values[name] = value
        return problem

    def problem(
        self,
        name: str,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        function: Callable[..., Any] | None = None,
    ) -> Problem:
        """Calls the operation's function, or else this one, on these arguments."""
        operation = operation_named(name)
        if misplaced := keywords.keys() & {"stream", "scratch", "algorithm"}:
            raise InvalidArgumentError(
                f"{min(misplaced)} is no part of a problem; give it to the plan"
            )
        function = function or operation.function
        problem = function(self, *arguments, **keywords) if function else None
        if not isinstance(problem, Problem):
            raise InvalidArgumentError(
                f"{name} states no problem: its function must return what run_operation gives"
            )
        return problem


def describe(
    operation: str, /, *arguments: Any, in_place: bool = False, **keywords: Any
) -> Problem:
    """The problem of a call on `TensorSpec`s. It is `support.problem`, without a backend.

    Raises:
        InvalidArgumentError: The operation is unknown, or the call is invalid.
    """
    return Describer(HOST, in_place).problem(operation, arguments, keywords)
