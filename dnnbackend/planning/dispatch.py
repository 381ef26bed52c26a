"""The path of every public call: from arguments to a cached plan, and on to its launch."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import Reserve
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.planner import PLAN_CACHE_ENTRIES, Planner
from dnnbackend.runtime.imports import ForeignMemory, hand_back, take_for_call
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

Describe = Callable[..., Problem]
_Output = TypeVar("_Output")


def _describe(
    describe: Describe,
    specs: tuple[TensorSpec | None, ...],
    settings: tuple[Hashable, ...],
    out: tuple[TensorSpec | None, ...] | None,
) -> Problem:
    problem = describe(*specs, *settings)
    if out is None:
        return problem
    return problem.with_outputs(_by_name(problem, out))


def _by_name(problem: Problem, out: Sequence[_Output | None]) -> dict[str, _Output]:
    """The outputs that are given. `out` follows the named tuple, or only the outputs that exist."""
    names, every = problem.output_names, problem.signature.outputs
    if problem.signature.result and len(out) > len(names):
        names = (*every, "reserve")[: max(len(out), len(every))]
    given = {name: each for name, each in zip(names, out, strict=False) if each is not None}
    if len(out) != len(names) or not given.keys() <= set(problem.output_names):
        wanted = ", ".join(problem.output_names)
        raise InvalidArgumentError(f"out must hold a tensor or None for each of: {wanted}")
    return given


def _outputs(out: Any) -> list[Any]:
    """A named tuple of earlier results will do, though an RNN's reserve is always new."""
    listed = out if isinstance(out, tuple | list) else [out]
    return [None if isinstance(each, Reserve) else each for each in listed]


_OPTIONS = "out", "stream", "scratch", "algorithm"  # the keywords of every operation
_NO_OPTIONS = (None,) * len(_OPTIONS)


def parse_options(method: str, options: Mapping[str, Any]) -> tuple[Any, ...]:
    """The values of `out`, `stream`, `scratch` and `algorithm`. Any other is a `TypeError`."""
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}")
    get = options.get
    return get("out"), get("stream"), get("scratch"), get("algorithm")


class Dispatcher:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.device = planner.device
        # Keyed by the raw arguments, so that a repeated call validates nothing again.
        self._cached = functools.lru_cache(PLAN_CACHE_ENTRIES, typed=True)(self._plan)

    def _plan(
        self,
        describe: Describe,
        specs: tuple[TensorSpec | None, ...],
        out: tuple[TensorSpec | None, ...] | None,
        algorithm: str | None,
        *settings: Hashable,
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
        options: Mapping[str, Any],
    ) -> Any:
        """`describe` takes the inputs' specs and then the settings, and gives the problem.

        It is named like the public method. The inputs are in the order of the problem's signature.
        """
        out, stream, scratch, algorithm = (
            parse_options(describe.__name__.rstrip("_"), options) if options else _NO_OPTIONS
        )
        device, tensors = self.device, []
        specs: list[TensorSpec | None] = []
        loans: list[ForeignMemory] = []
        if stream is not None and type(stream) is not Stream:
            stream = device.resolve_stream(stream)  # before planning, which minds its capture
        for name, operand in inputs.items():
            if operand is None:
                specs.append(None)
                continue
            if type(operand) is not Tensor or operand.device is not device:
                operand = inputs[name] = take_for_call(device, operand, name, stream, loans)
            specs.append(operand.spec)
            tensors.append(operand)
        out_specs = None
        if out is not None:
            out = [
                None if each is None else take_for_call(device, each, "out", stream, loans)
                for each in _outputs(out)
            ]
            out_specs = tuple([each and each.spec for each in out])
        key: tuple[Any, ...] = describe, tuple(specs), out_specs, algorithm, *settings
        try:
            plan = self._cached(*key)
        except TypeError:  # an unhashable argument, which validation will name
            plan = self._plan(*key)
        is_usual = out is None and scratch is None and not loans
        if is_usual and plan.shortcut and (result := plan.shortcut(tensors, stream)):
            return result
        if out is not None:
            inputs.update(_by_name(plan.problem, out))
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
        # Equal specs are one object, so only real tensors can tell.
        real = out[0] is not None and not isinstance(out[0], TensorSpec)
        reused = real and any(inputs.get(name) is out[0] for name in problem.signature.reusable)
        return problem.with_operands({}, in_place=reused)
