"""The path of every public call: from arguments to a cached plan, and on to its launch."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from dnnbackend.ops.methods import NO_OPTIONS, Operand, parse_options
from dnnbackend.ops.operation import Operation
from dnnbackend.ops.stating import Specs, listed_outputs, outputs_by_name, state_problem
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
        if problem.VALUES or (values and not problem.SCALES):  # methods check their own scales
            fields = problem.launch_values(values or {})
        else:
            fields = {**values} if values else {}
        for at, name in plan.numbered_inputs:
            fields[name] = tensors[at]
        if out is not None:
            fields.update(outputs_by_name(problem, out))
        try:
            return plan.run(fields, out is not None, stream, scratch)
        finally:
            if loans:
                hand_back(loans)
