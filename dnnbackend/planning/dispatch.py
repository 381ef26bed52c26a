"""The path of every public call: from arguments to a cached plan, and on to its launch."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.methods import NO_OPTIONS, Operand, parse_options
from dnnbackend.ops.operation import Operation
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.stating import Specs, listed_outputs, outputs_by_name, state_problem
from dnnbackend.planning.bound import BoundCall
from dnnbackend.planning.operands import check_writes
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.planner import PLAN_CACHE_ENTRIES, Planner
from dnnbackend.runtime import captures
from dnnbackend.runtime.imports import ForeignMemory, hand_back, take_for_call
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

_NO_OPTION_VALUES = parse_options("", NO_OPTIONS)


class Dispatcher:
    """The interpreter that launches."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.device = planner.device
        # Keyed by the raw arguments, so that a repeated call validates nothing again.
        self._cached = functools.lru_cache(PLAN_CACHE_ENTRIES, typed=True)(self._plan)
        self._clearings = 0

    def _plan(
        self,
        operation: Operation[Any],
        specs: Specs,
        out: Specs | None,
        algorithm: str | None,
        *settings: Hashable,
    ) -> Plan:
        return self.planner.plan(state_problem(operation, specs, settings, out), algorithm)

    def clear(self) -> None:
        self._cached.cache_clear()
        self.planner.clear()
        self._clearings += 1

    def bind(
        self,
        is_overridden: Callable[[], bool],
        operation: Operation[Any],
        inputs: Sequence[Operand],
        settings: tuple[Any, ...] = (),
        values: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] = NO_OPTIONS,
    ) -> BoundCall | None:
        """Takes what `run` does, and launches nothing. See `support.bind`."""
        out, stream, scratch, algorithm = parse_options(operation.name, options)
        if stream is not None or scratch is not None:
            raise InvalidArgumentError("bind takes neither stream nor scratch")
        given = [
            None if each is None else self.device.as_tensor(each, operation.input_name(at))
            for at, each in enumerate(inputs)
        ]
        outputs = [
            None if each is None else self.device.as_tensor(each, "out")
            for each in listed_outputs(out)
        ]
        specs, out_specs = (tuple(t and t.spec for t in each) for each in (given, outputs))
        if not any(outputs):
            raise InvalidArgumentError("bind needs out=, with a tensor for each result")
        clearings = self._clearings
        key: tuple[Any, ...] = operation, specs, out_specs, algorithm, *settings
        try:
            plan = self._cached(*key)
        except TypeError:
            plan = self._plan(*key)
        problem = plan.problem
        tensors = dict(zip(problem.input_names, filter(None, given), strict=True))
        tensors |= outputs_by_name(problem, outputs)
        fields = self._launch_values(problem, values)
        if operation.reserve or plan.scratch_for or problem.host_state(fields):
            return None
        written = [*problem.output_names, *problem.updated]
        if tensors.keys() != problem.operands.keys() or check_writes(problem, tensors, written):
            return None

        def is_current() -> bool:
            is_diverted = (captures.recorders or captures.tracers) and (
                captures.recorder() or captures.tracer()
            )
            return clearings == self._clearings and not (is_diverted or is_overridden())

        return BoundCall(plan, tensors, fields, self.planner.allocator, is_current)

    @staticmethod
    def _launch_values(problem: Problem, values: Mapping[str, Any] | None) -> dict[str, Any]:
        if problem.VALUES or (values and not problem.SCALES):  # methods check their own scales
            return problem.launch_values(values or {})
        return {**values} if values else {}

    def run(
        self,
        operation: Operation[Any],
        inputs: Sequence[Operand],
        settings: tuple[Any, ...] = (),
        values: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] = NO_OPTIONS,
    ) -> Any:
        """`run_operation`: plans the call, unless its plan is cached, and enqueues it."""
        if captures.tracers and (tracer := captures.tracer()):
            return tracer.call(self.planner, operation, inputs, settings, values, options)
        out, stream, scratch, algorithm = (
            parse_options(operation.name, options) if options else _NO_OPTION_VALUES
        )
        device, tensors = self.device, []
        specs: list[TensorSpec | None] = []
        loans: list[ForeignMemory] = []
        if stream is not None and type(stream) is not Stream:
            stream = device.resolve_stream(stream)  # first, so that planning sees its capture
        for operand in inputs:
            if operand is None:
                specs.append(None)
                continue
            if type(operand) is not Tensor or operand.device is not device:
                name = operation.input_name(len(specs))
                operand = take_for_call(device, operand, name, stream, loans)
            specs.append(operand.spec)
            tensors.append(operand)
        out_specs = None
        if out is not None:
            out = [
                None if each is None else take_for_call(device, each, "out", stream, loans)
                for each in listed_outputs(out)
            ]
            out_specs = tuple([each and each.spec for each in out])
        key: tuple[Any, ...] = operation, tuple(specs), out_specs, algorithm, *settings
        try:
            plan = self._cached(*key)
        except TypeError:  # an unhashable argument, which validation will name
            plan = self._plan(*key)
        is_usual = out is None and scratch is None and not loans
        if is_usual and plan.shortcut and (result := plan.shortcut(tensors, stream)):
            return result
        problem = plan.problem
        fields = self._launch_values(problem, values)
        for at, name in plan.numbered_inputs:
            fields[name] = tensors[at]
        if out is not None:
            fields.update(outputs_by_name(problem, out))
        try:
            return plan.run(fields, out is not None, stream, scratch)
        finally:
            if loans:
                hand_back(loans)
