"""A problem with its algorithm chosen and compiled, ready to launch."""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import attrs

from dnnbackend.arguments import as_int
from dnnbackend.errors import InvalidArgumentError, LibraryError, OutOfMemoryError, UnsupportedError
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import Origin, Reserve, RnnResult
from dnnbackend.planning import capturing
from dnnbackend.planning.operands import check_writes
from dnnbackend.planning.profiling import SAMPLES, Bench, ProfileResult
from dnnbackend.planning.runner import Call, Launch, Runner, Trait, blank_call
from dnnbackend.planning.shortcut import shortcut
from dnnbackend.runtime import captures
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.dtypes import uint8
from dnnbackend.runtime.graph import Recorder
from dnnbackend.runtime.imports import ForeignMemory, hand_back, take_for_call
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

if TYPE_CHECKING:
    from dnnbackend.planning.planner import Planner

Scratch = Allocator | Tensor | None

log = logging.getLogger("dnnbackend")


class Choice(NamedTuple):
    """How a plan's runner was chosen."""

    basis: str
    pinned: bool
    seconds: float | None = None
    passed_over: Callable[[], Mapping[str, str]] = dict  # worked out only if someone asks


def _serves_as(given: TensorSpec, planned: TensorSpec) -> bool:
    """A plan for any address takes an aligned one too."""
    return TensorSpec(given.shape, given.dtype, given.strides, aligned=False) is planned


class Plan:
    """Call it with the problem's inputs, and then its outputs unless they are to be allocated."""

    def __init__(self, planner: Planner, problem: Problem, runner: Runner, choice: Choice) -> None:
        self.problem = problem
        self.algorithm = runner.name
        self.scratch_bytes = runner.scratch_bytes
        self.deterministic = runner.deterministic
        self.traits = cast(frozenset[Trait], runner.traits)
        self.steps = runner.steps
        self.warning = runner.warning
        self.last_resort = runner.last_resort and choice.seconds is None  # timing overrules it
        self.launch = planner.device.bound(cast(Launch, runner.launch))
        self.shortcut = shortcut(problem, runner, planner.device, planner.allocator)
        self.reserve_bytes = runner.reserve_bytes
        self.scratch_for = runner.scratch_for
        # The backend's own runner that does this problem's work, below any lowerings.
        self.origin = Origin(planner.backend, runner.name, problem.dtype)
        for step in runner.steps:
            if type(step.problem) is type(problem):
                self.origin = step.origin
        self.scratch_spec = TensorSpec((runner.scratch_bytes,), uint8)
        self.blank_call = blank_call(problem, planner.device)
        self._planner, self._device, self._allocator = planner, planner.device, planner.allocator
        self._default_stream = planner.device.default_stream
        self._choice = choice
        listed = [(at, *operand) for at, operand in enumerate(problem.operands.items())]
        self._input_count = len(problem.input_names)
        self._expected = {count: listed[:count] for count in (self._input_count, len(listed))}
        self._defaults: dict[str, Any] = {}
        self._reads = [name for name in problem.input_names if name not in problem.updated]
        self._outputs = [
            (name, spec, spec.nbytes if spec.is_plain else 0)
            for name, spec in zip(problem.output_names, problem.outputs, strict=True)
        ]
        self._result = problem.signature.result
        self._has_reserve = "reserve" in problem.VALUES
        self._result_names = problem.signature.outputs + ("reserve",) * (self._result is RnnResult)
        # What a call without launch values gets, where that is known ahead.
        self._usual_values = None if problem.scaled or problem.VALUES else problem.launch_values({})
        self._updated = list(problem.updated)
        self._written = list(dict.fromkeys(problem.output_names + problem.updated))

    def __call__(
        self,
        *operands: Any,
        stream: Stream | None = None,
        scratch: Scratch = None,
        **values: Any,
    ) -> Any:
        quick = self.shortcut
        if quick and scratch is None and not values and (result := quick(operands, stream)):
            return result
        problem, device = self.problem, self._device
        if (expected := self._expected.get(len(operands))) is None:
            raise InvalidArgumentError(
                f"the plan takes the operands ({', '.join(problem.input_names)}), then optionally "
                f"({', '.join(problem.output_names)}); it got {len(operands)}"
            )
        if values or self._usual_values is None:
            fields = problem.launch_values(self._defaults | values)
        else:
            fields = self._usual_values.copy()
        loans: list[ForeignMemory] = []
        for at, name, spec in expected:
            operand = operands[at]
            if type(operand) is not Tensor or operand.device is not device:
                operand = take_for_call(device, operand, name, stream, loans)
            if operand.spec is not spec and not _serves_as(operand.spec, spec):
                raise InvalidArgumentError(f"{name} is {operand.spec}, but the plan is for {spec}")
            fields[name] = operand
        try:
            return self.run(fields, len(operands) > self._input_count, stream, scratch)
        finally:
            if loans:
                hand_back(loans)

    def run(
        self, fields: dict[str, Any], has_outputs: bool, stream: Stream | None, scratch: Scratch
    ) -> Any:
        """Launches on operands and values that are known to match the problem."""
        stream = self._default_stream if stream is None else self._device.resolve_stream(stream)
        missing, written = self._outputs, self._updated
        if has_outputs or written:
            if any(name not in fields for name in written):
                raise InvalidArgumentError("accumulate needs out=, the tensor to add to")
            missing = [each for each in missing if each[0] not in fields]
            written = [name for name in self._written if name in fields]
            if check_writes(self.problem, fields, written) and not self.problem.in_place:
                algorithm = self.algorithm if self._choice.pinned else None
                plan = self._planner.plan(attrs.evolve(self.problem, in_place=True), algorithm)
                return plan.run(fields, has_outputs, stream, scratch)
        if self.scratch_for or scratch is not None:
            needed = self.scratch_spec_for(fields).nbytes
            self._check_scratch(scratch, fields, needed)
            if isinstance(scratch, Tensor) and scratch.nbytes < needed:
                leaner = self._within_buffer(scratch, needed)
                return leaner.run(fields, has_outputs, stream, scratch)
        allocator, recorder = self._allocator, None
        if captures.recorders or stream.shared:
            if recorder := captures.recorder():
                capturing.check_recorder(recorder, stream)
                capturing.check_replayable(self, fields)
                allocator = recorder.allocator(allocator)
            elif stream.is_capturing:
                self._join_framework_capture(fields, not missing, scratch)

        call = Call(**fields)
        given = vars(call)
        given |= self.blank_call
        given["stream"] = stream
        for name, spec, plain_bytes in missing:
            if plain_bytes:
                memory = DeviceMemory.allocate(allocator, plain_bytes, stream)
                given[name] = Tensor(memory, spec, memory.pointer)
            else:
                given[name] = self._device.empty(spec, stream=stream, allocator=allocator)
        if recorder:
            self._record(recorder, call, scratch)
        else:
            for name in self._reads:
                if stream not in given[name].memory.users:
                    given[name].memory.before_read(stream)
            for name in written:  # a new result is in order already
                given[name].memory.before_write(stream)
            self._enqueue(call, scratch)
        if self._result is None:
            return given[self._result_names[0]]
        return self._result(*[given[name] for name in self._result_names])

    def with_defaults(self, values: Mapping[str, Any]) -> Plan:
        """The same plan, which takes these launch values unless a call gives others."""
        plan = copy.copy(self)
        plan._defaults, plan._usual_values = dict(values), None
        return plan

    def scratch_spec_for(self, values: Mapping[str, Any]) -> TensorSpec:
        if self.scratch_for is None:
            return self.scratch_spec
        return TensorSpec((self.scratch_for(values),), uint8)

    def _enqueue(self, call: Call, scratch: Scratch) -> None:
        borrowed = None
        if self.scratch_bytes:
            spec = self.scratch_spec_for(vars(call))
            if isinstance(scratch, Tensor):
                scratch.memory.before_write(call.stream)
                call.scratch = Tensor(scratch.memory, spec, scratch.pointer)
            else:
                allocator = self._allocator if scratch is None else scratch
                try:
                    borrowed = DeviceMemory.allocate(allocator, spec.nbytes, call.stream)
                except OutOfMemoryError as error:
                    if (leaner := self._leaner(self.scratch_bytes - 1)) is None:
                        raise
                    log.info(
                        "%s; %s serves in place of %s", error, leaner.algorithm, self.algorithm
                    )
                    return leaner._enqueue(call, scratch)
                call.scratch = Tensor(borrowed, spec, borrowed.pointer)
        try:
            if self._has_reserve and call.reserve is not None:
                self._open_reserve(call.reserve, call.stream, self._allocator)
            self.launch(call)
        except LibraryError as error:
            error.problem = self.problem
            raise
        finally:
            if borrowed is not None:
                borrowed.release()

    def _record(self, recorder: Recorder, call: Call, scratch: Scratch) -> None:
        device, allocator, given = self._device, self._allocator, vars(call)
        written = {*self._written, "scratch"}
        if self.scratch_bytes:
            spec = self.scratch_spec_for(given)
            if not isinstance(scratch, Tensor):
                pool = recorder.allocator(allocator if scratch is None else scratch)
                scratch = device.empty(spec, stream=call.stream, allocator=pool)
            call.scratch = Tensor(scratch.memory, spec, scratch.pointer)
        if self._has_reserve and call.reserve is not None:
            self._open_reserve(call.reserve, call.stream, recorder.allocator(allocator))
            recorder.note(call.reserve.memory, written=self.problem.kind != "backward")
        names = *self.problem.operands, "scratch"
        noted = {name: recorder.note(given[name], name in written) for name in names}
        recorder.add(self.launch, Call(**given | noted), needs=self)

    def _join_framework_capture(
        self, fields: Mapping[str, Any], has_outputs: bool, scratch: Scratch
    ) -> None:
        allocator = self._allocator
        capturing.check_replayable(self, fields)
        if not has_outputs or (self.reserve_bytes and self.problem.kind != "backward"):
            capturing.check_allocator(allocator, "results")
        if self.scratch_bytes:
            capturing.check_allocator(allocator if scratch is None else scratch, "scratch")
        for name in fields.keys() & self.problem.operands.keys():
            fields[name].memory.expose()  # we do not see the replays
        self._planner.captured.add(self)

    def _open_reserve(self, reserve: Reserve, stream: Stream, allocator: Allocator) -> None:
        device = self._device
        if self.problem.kind == "backward":
            device.as_tensor(reserve.memory, "reserve").memory.before_read(stream)
        else:
            spec = TensorSpec((self.reserve_bytes,), uint8)
            reserve.begin(self.origin, device.empty(spec, stream=stream, allocator=allocator))

    def _leaner(self, scratch_limit: int) -> Plan | None:
        """The best plan within this limit, if the caller lets the algorithm change."""
        if self._choice.pinned or self._planner.config.deterministic:
            return None
        try:
            return self._planner.plan_within(self.problem, scratch_limit)
        except UnsupportedError:
            return None

    def _within_buffer(self, scratch: Tensor, needed: int) -> Plan:
        """For a buffer that is too small, such as one that was sized under an earlier release."""
        if (leaner := self._leaner(scratch.nbytes)) is None:
            raise InvalidArgumentError(
                f"scratch must be of at least {needed:,} bytes for {self.algorithm}, "
                f"not {scratch.spec}"
            )
        warnings.warn(
            f"scratch has {scratch.nbytes:,} bytes, and {self.algorithm} needs {needed:,}; "
            f"{leaner.algorithm}, which may be much slower, runs {self.problem}",
            RuntimeWarning,
            stacklevel=2,
        )
        return leaner

    def _check_scratch(self, scratch: object, fields: Mapping[str, Any], needed: int) -> None:
        limit = self._planner.config.scratch_limit
        if self.scratch_for and limit is not None and needed > limit:
            raise OutOfMemoryError(needed, f"{self._device} within scratch_limit, {limit:,}")
        if scratch is None or isinstance(scratch, Allocator):
            return
        if not isinstance(scratch, Tensor):
            kind = type(scratch).__name__
            raise InvalidArgumentError(f"scratch must be an Allocator or a Tensor, not {kind}")
        spec = self._device.as_tensor(scratch, "scratch").spec
        if not spec.is_plain or scratch.memory.read_only:
            raise InvalidArgumentError(f"scratch must be writable, packed and aligned, not {spec}")
        for name in self.problem.operands:
            if name in fields and scratch.overlaps(fields[name]):
                raise InvalidArgumentError(f"scratch overlaps {name}")

    def profile(self, *, samples: int = SAMPLES, **values: Any) -> ProfileResult:
        """Times launches on private buffers, with these launch values or with made-up ones."""
        samples = as_int("samples", samples, 1)
        with Bench(self.problem, self._device, self._allocator, self._defaults | values) as bench:
            pinned = copy.copy(self)  # short of scratch, another runner would be timed
            pinned._choice = Choice("timing", True)
            return bench.profile(pinned, samples=samples)

    @property
    def passed_over(self) -> Mapping[str, str]:
        """Why each other candidate was not chosen."""
        return self._choice.passed_over()

    def explain(self) -> str:
        """What was chosen, what was passed over and why, and the steps of a lowering."""
        choice = self._choice
        notes = [f"{self.scratch_bytes:,} bytes of scratch", *sorted(self.traits)]
        notes += ["deterministic"] * self.deterministic
        notes += [] if choice.seconds is None else [f"{choice.seconds * 1e6:,.1f} us"]
        lines = [str(self.problem), f"  runs {self.algorithm} ({', '.join(notes)}): {choice.basis}"]
        lines += [f"  passed over {name}: {reason}" for name, reason in self.passed_over.items()]
        for number, step in enumerate(self.steps, 1):
            lines.append(f"  step {number}: " + step.explain().replace("\n", "\n  "))
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Plan {self.algorithm} for {self.problem}>"
