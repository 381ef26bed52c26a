"""The path of every public call: from arguments to a cached plan, and on to its launch."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import Reserve
from dnnbackend.planning.plan import Plan, Scratch
from dnnbackend.planning.planner import PLAN_CACHE_ENTRIES, Planner
from dnnbackend.runtime.imports import ForeignMemory, hand_back, take_for_call
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

Describe = Callable[..., Problem]


def _describe(
    describe: Describe,
    specs: tuple[TensorSpec | None, ...],
    settings: tuple[Hashable, ...],
    out: tuple[TensorSpec | None, ...] | None,
) -> Problem:
    problem = describe(*specs, *settings)
    if out is None:
        return problem
    names = problem.output_names
    if len(out) != len(names) or None in out:
        raise InvalidArgumentError(f"out must hold one tensor for each of: {', '.join(names)}")
    return problem.with_outputs({n: spec for n, spec in zip(names, out, strict=True) if spec})


def _outputs(out: Any) -> list[Any]:
    """A named tuple of earlier results will do: what they lack, such as a gradient, is None."""
    return (
        [each for each in out if each is not None and not isinstance(each, Reserve)]
        if isinstance(out, tuple | list)
        else [out]
    )


class Dispatcher:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.device = planner.device
        # Keyed by the raw arguments, so that a repeated call validates nothing again.
        self._cached = functools.lru_cache(PLAN_CACHE_ENTRIES)(self._plan)

    def _plan(
        self,
        describe: Describe,
        specs: tuple[TensorSpec | None, ...],
        settings: tuple[Hashable, ...],
        out: tuple[TensorSpec | None, ...] | None,
        algorithm: str | None,
    ) -> Plan:
        return self.planner.plan(_describe(describe, specs, settings, out), algorithm)

    def clear(self) -> None:
        self._cached.cache_clear()
        self.planner.clear()

    def run(
        self,
        describe: Describe,
        inputs: dict[str, Any],
        settings: tuple[Any, ...],
        values: Mapping[str, Any] | None,
        out: Any = None,
        stream: Stream | None = None,
        scratch: Scratch = None,
        algorithm: str | None = None,
    ) -> Any:
        """`describe` takes the inputs' specs and then the settings, and gives the problem."""
        device, specs = self.device, []
        loans: list[ForeignMemory] = []
        if stream is not None and type(stream) is not Stream:
            stream = device.resolve_stream(stream)  # before planning, which minds its capture
        for name, operand in inputs.items():
            if operand is not None and (
                type(operand) is not Tensor or operand.device is not device
            ):
                operand = inputs[name] = take_for_call(device, operand, name, stream, loans)
            specs.append(operand and operand.spec)
        out_specs = None
        if out is not None:
            out = [take_for_call(device, each, "out", stream, loans) for each in _outputs(out)]
            out_specs = tuple([each.spec for each in out])
        key = describe, tuple(specs), settings, out_specs, algorithm
        try:
            plan = self._cached(*key)
        except TypeError:  # an unhashable argument, which validation will name
            plan = self._plan(*key)
        if out is not None:
            inputs.update(zip(plan.problem.output_names, out, strict=True))
        if plan.problem.VALUES:  # checking these takes the problem
            values = plan.problem.launch_values(values or {})
        if values:
            inputs.update(values)
        try:
            return plan.run(inputs, out is not None, stream, scratch)
        finally:
            if loans:
                hand_back(loans)

    def describe(
        self,
        describe: Describe,
        inputs: dict[str, Any],
        settings: tuple[Any, ...],
        out: Any,
    ) -> Problem:
        """The problem that `run` would solve. Specs may stand in for tensors."""

        def spec_of(name: str, operand: Any) -> TensorSpec | None:
            if operand is None or isinstance(operand, TensorSpec):
                return operand
            return self.device.as_tensor(operand, name).spec

        specs = tuple(spec_of(name, operand) for name, operand in inputs.items())
        if out is None:
            return _describe(describe, specs, settings, None)
        out = _outputs(out)
        problem = _describe(describe, specs, settings, tuple(spec_of("out", o) for o in out))
        reused = any(inputs.get(name) is out[0] for name in problem.signature.reusable)
        return problem.with_operands({}, in_place=reused)
