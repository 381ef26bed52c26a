"""A function's eager calls in float64, and how far rounding can move their results.

Worst-case bounds multiply from layer to layer, and after three would admit anything. So the calls
are repeated, each result being disturbed at random by its own operation's bound. It shares no code
with the tracer or the passes.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy
from numpy.lib.stride_tricks import as_strided

from dnnbackend.conformance.bounds import allowed
from dnnbackend.conformance.bounds.model import UNDECIDED, rounding
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.programs.case import ProgramCase
from dnnbackend.ops.methods import NO_OPTIONS, Operand
from dnnbackend.ops.operation import Operation
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.stating import listed_outputs, outputs_by_name, state_problem
from dnnbackend.planning.runner import Trait
from dnnbackend.planning.steps import Slot
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import Array, DType, float64
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.support.operations import Operations

_ROUNDS = 3, 24  # each of two opposite disturbances; the further ones only where needed
_MARGIN = 2  # times the largest movement that was seen


class Call(NamedTuple):
    problem: Problem
    slots: Mapping[str, Slot]
    values: Mapping[str, Any]


class Recorder(Operations):
    """Stands for a backend and its device, and notes the calls."""

    def __init__(self) -> None:
        self.device = self
        self.calls: list[Call] = []
        self.buffers: dict[str, tuple[TensorSpec, float]] = {}  # each with its first value

    def full(self, spec: TensorSpec, value: float, name: str = "") -> Slot:
        self.buffers[name := name or str(len(self.buffers))] = spec, value
        return Slot(name, 0, spec, 1)

    def empty(self, shape: Sequence[int], dtype: Any, layout: str | None = None) -> Slot:
        return self.full(TensorSpec.packed(shape, dtype, layout or "channels_first"), numpy.nan)

    def zeros(self, shape: Sequence[int], dtype: Any) -> Slot:
        return self.full(TensorSpec(shape, dtype), 0)

    def run_operation(
        self,
        operation: Operation[Any],
        inputs: Sequence[Operand],
        settings: tuple[Any, ...] = (),
        values: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] = NO_OPTIONS,
    ) -> Any:
        def specs(slots: Sequence[Slot | None]) -> tuple[TensorSpec | None, ...]:
            return tuple(None if each is None else each.spec for each in slots)

        out = listed_outputs(options["out"]) if "out" in options else None
        problem = state_problem(operation, specs(inputs), settings, specs(out) if out else None)
        slots = {operation.input_name(at): each for at, each in enumerate(inputs) if each}
        slots |= outputs_by_name(problem, out) if out else {}
        for name in problem.output_names:
            if name not in slots:
                slots[name] = self.full(problem.operands[name], numpy.nan)
        self.calls.append(Call(problem, slots, problem.launch_values(values or {})))
        results = [slots.get(name) for name in operation.result_names]
        return operation.result(*results) if operation.result else results[0]


class _Memory:
    """The recorded buffers, with a float64 for each element whatever its type."""

    def __init__(self, recorder: Recorder) -> None:
        self._blocks = {}
        for name, (spec, value) in recorder.buffers.items():
            low, high = (end // spec.dtype.itemsize for end in spec.extent)
            self._blocks[name] = numpy.full(high - low, value, float64), -low

    def __getitem__(self, slot: Slot) -> Array:
        block, start = self._blocks[slot.source]
        strides = [step * block.itemsize for step in slot.strides]
        return as_strided(block[start + slot.offset // slot.dtype.itemsize :], slot.shape, strides)


class Oracle:
    """`expected` has what each result holds after the calls, and then each argument."""

    def __init__(self, case: ProgramCase, arrays: Mapping[str, Array]) -> None:
        self._case, self._arrays, self._recorder = case, arrays, Recorder()
        specs = {**case.arguments, **case.constants}
        self._given = {name: self._recorder.full(spec, 0, name) for name, spec in specs.items()}
        arguments = {name: self._given[name] for name in case.arguments}
        function = case.function(self._recorder, {n: self._given[n] for n in case.constants})
        self.results: tuple[Slot, ...] = function(*arguments.values())
        self._observed = {f"result {at}": each for at, each in enumerate(self.results)} | arguments
        self.problems = [call.problem for call in self._recorder.calls]
        self._seen: list[tuple[dict[str, Any], dict[str, Array]]] = []  # each call's data
        memory = self._filled(arrays)
        for call in self._recorder.calls:
            given = {name: memory[slot].copy() for name, slot in self._reads(call)}
            self._seen.append((given := {**given, **call.values}, evaluate(call.problem, given)))
            for name, values in self._seen[-1][1].items():
                memory[call.slots[name]][...] = values
        self.expected = {name: memory[slot] for name, slot in self._observed.items()}

    def _reads(self, call: Call) -> Iterator[tuple[str, Slot]]:
        return ((n, call.slots[n]) for n in (*call.problem.input_names, *call.problem.updated))

    def _filled(self, arrays: Mapping[str, Array]) -> _Memory:
        memory = _Memory(self._recorder)
        for name, slot in self._given.items():
            memory[slot][...] = arrays[name]
        return memory

    def _disturbed(
        self, bounds: Sequence[Mapping[str, Array]], seed: int, sign: int
    ) -> dict[str, Array]:
        rng = numpy.random.default_rng(seed)

        def disturb(values: Array, bound: Array, dtype: DType) -> Array:
            # Part of it is common to all the elements, as when a rounded number is added to them.
            noise = rng.normal(size=values.shape) + rng.normal() / 2
            moved = values + sign * noise * numpy.where(bound == UNDECIDED, numpy.nan, bound)
            return numpy.where(abs(moved) <= float(ml_dtypes.finfo(dtype).max), moved, numpy.nan)

        # What is folded from the constants is rounded to the type of the data.
        dtypes = (spec.dtype for spec, _ in self._recorder.buffers.values())
        narrowest, arrays = max(dtypes, key=lambda d: ml_dtypes.finfo(d).eps), dict(self._arrays)
        for name in self._case.constants:
            values = arrays[name].astype(float64)
            arrays[name] = disturb(values, rounding(values, narrowest), float64)
        memory = self._filled(arrays)
        for call, own in zip(self._recorder.calls, bounds, strict=True):
            given = {name: memory[slot].copy() for name, slot in self._reads(call)}
            for name, values in evaluate(call.problem, {**given, **call.values}).items():
                memory[call.slots[name]][...] = disturb(values, own[name], call.slots[name].dtype)
        return {name: memory[slot] for name, slot in self._observed.items()}

    def bounds(self, traits: frozenset[Trait]) -> Iterator[dict[str, Array]]:
        """A bound for each element of `expected`, and then one from more rounds, which is wider."""
        each_call = [
            allowed(Case(problem), given, results, traits)
            for problem, (given, results) in zip(self.problems, self._seen, strict=True)
        ]
        moved = {name: numpy.zeros(values.shape) for name, values in self.expected.items()}
        for seed in range(_ROUNDS[-1]):
            for sign in 1, -1:
                with numpy.errstate(all="ignore"):
                    for name, values in self._disturbed(each_call, seed, sign).items():
                        moved[name] = numpy.maximum(moved[name], abs(values - self.expected[name]))
            if seed + 1 in _ROUNDS:
                yield {name: self._bound(name, each) for name, each in moved.items()}

    def _bound(self, name: str, moved: Array) -> Array:
        """A NaN that only a disturbance gives stands for an overflow, or a value left undecided."""
        is_open = numpy.isnan(moved) & ~numpy.isnan(self.expected[name])
        return numpy.where(is_open, UNDECIDED, _MARGIN * numpy.nan_to_num(moved))
