"""The public face of a compiled launch: it binds operands, allocates, and orders streams."""

import copy
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self

import attrs

from dnnbackend.arguments import as_int
from dnnbackend.config import Config
from dnnbackend.errors import InvalidArgumentError, LibraryError, OutOfMemoryError, UnsupportedError
from dnnbackend.ops.methods import Scratch
from dnnbackend.ops.problem import Problem
from dnnbackend.planning import capturing
from dnnbackend.planning.choice import FOR_TIMING, Choice
from dnnbackend.planning.compiled import Compiled
from dnnbackend.planning.operands import check_scratch, check_writes, mismatch, wrong_count
from dnnbackend.planning.profiling import SAMPLES, Bench, ProfileResult
from dnnbackend.planning.runner import Call
from dnnbackend.planning.shortcut import Shortcut
from dnnbackend.runtime import captures
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.imports import ForeignMemory, hand_back, take_for_call
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

log = logging.getLogger("dnnbackend")


class Replan(Protocol):
    def __call__(
        self,
        problem: Problem,
        algorithm: str | None = None,
        *,
        scratch_limit: int | None = None,
        may_use_host: bool = False,
    ) -> "Plan": ...


@attrs.frozen(eq=False)
class Context:
    """What a plan needs of its backend."""

    device: Device
    allocator: Allocator
    config: Config
    replan: Replan  # for a call that turns out to be in place, or short of scratch
    captured: set[Compiled] = attrs.field(factory=set)  # kept alive for frameworks' graphs


class Plan:
    """A problem with its algorithm chosen and compiled. `support.plan` makes one.

    Attributes:
        problem: What it solves.
        algorithm: The name of its runner or lowering.
        scratch_bytes: The most scratch that a launch needs.
        deterministic: Whether repeated launches give the same bits.
        traits: What it declares about its arithmetic.
        steps: For a lowering, the plan of each step.
    """

    def __init__(
        self,
        compiled: Compiled,
        choice: Choice,
        steps: tuple["Plan", ...],
        shortcut: Shortcut | None,
        context: Context,
    ) -> None:
        self.compiled, self.steps, self.shortcut = compiled, steps, shortcut
        self.problem = problem = compiled.problem
        self.algorithm = compiled.algorithm
        self.scratch_bytes = compiled.scratch_bytes
        self.scratch_spec = compiled.scratch_spec
        self.launch = compiled.launch
        self.scratch_for = compiled.scratch_for
        self.reserve_bytes = compiled.reserve_bytes
        self.deterministic = compiled.deterministic
        self.traits = compiled.traits
        self.origin = compiled.origin
        self.choice, self._context = choice, context
        self._defaults: dict[str, Any] = {}

        # The rest is worked out here to keep it off the path of each call.
        listed = [(at, *operand) for at, operand in enumerate(problem.operands.items())]
        self.numbered_inputs = list(enumerate(problem.input_names))
        self._input_count = len(problem.input_names)
        self._expected = {count: listed[:count] for count in (self._input_count, len(listed))}
        self._usual_values = None if problem.scaled or problem.VALUES else problem.launch_values({})
        self._reads = [name for name in problem.input_names if name not in problem.updated]
        self._outputs = [
            (name, spec, spec.nbytes if spec.is_plain else 0)
            for name, spec in zip(problem.output_names, problem.outputs, strict=True)
        ]
        self._updated = list(problem.updated)
        self._written = list(dict.fromkeys(problem.output_names + problem.updated))
        self._result, self._result_names = problem.op.result, problem.op.result_names
        self._has_reserve = problem.op.reserve is not None

    def __call__(
        self,
        *operands: Any,
        stream: Stream | None = None,
        scratch: Scratch = None,
        **values: Any,
    ) -> Any:
        """Enqueues the work.

        Args:
            *operands: A tensor for each of `problem.inputs`. Then one for each of
                `problem.outputs`, unless those are to be allocated.
            stream: By default, the device's default stream.
            scratch: An allocator, or a packed tensor of at least `scratch_bytes`.
            **values: Launch values, such as a scale or lengths. They default to those that were
                given to `support.problem`.

        Returns:
            What the operation's method returns.

        Raises:
            InvalidArgumentError: An operand or a value does not fit the problem.
            OutOfMemoryError: The results or the scratch could not be allocated.
        """
        if captures.tracers and (tracer := captures.tracer()):
            options = {"stream": stream, "scratch": scratch}
            return tracer.call_plan(self, operands, self._defaults | values, options)
        quick = self.shortcut
        if quick and scratch is None and not values and (result := quick(operands, stream)):
            return result
        problem, device = self.problem, self._context.device
        if (expected := self._expected.get(len(operands))) is None:
            raise wrong_count(problem, len(operands))
        if values or self._usual_values is None:
            fields = problem.launch_values(self._defaults | values)
        else:
            fields = self._usual_values.copy()
        loans: list[ForeignMemory] = []
        for at, name, spec in expected:
            operand = operands[at]
            if type(operand) is not Tensor or operand.device is not device:
                operand = take_for_call(device, operand, name, stream, loans)
            if operand.spec is not spec and (reason := mismatch(name, operand.spec, spec, "plan")):
                raise InvalidArgumentError(reason)
            fields[name] = operand
        try:
            return self.run(fields, len(operands) > self._input_count, stream, scratch)
        finally:
            if loans:
                hand_back(loans)

    def run(
        self, fields: dict[str, Any], has_outputs: bool, stream: Stream | None, scratch: Scratch
    ) -> Any:
        """Launches on operands and values, by name, that are known to match the problem."""
        compiled, context = self.compiled, self._context
        device, allocator, recorder = context.device, context.allocator, None
        stream = device.default_stream if stream is None else device.resolve_stream(stream)
        missing, written = self._outputs, self._updated
        if has_outputs or written:
            if written and any(name not in fields for name in written):
                raise InvalidArgumentError("accumulate needs out=, the tensor to add to")
            missing = [each for each in missing if each[0] not in fields]
            written = [name for name in self._written if name in fields]
            if check_writes(self.problem, fields, written) and not self.problem.in_place:
                return self._in_place().run(fields, has_outputs, stream, scratch)
        if compiled.scratch_for or scratch is not None:
            needed = check_scratch(compiled, scratch, fields, device, context.config.scratch_limit)
            if isinstance(scratch, Tensor) and scratch.nbytes < needed:
                leaner = self._within_buffer(scratch, needed)
                return leaner.run(fields, has_outputs, stream, scratch)
        if captures.recorders or stream.shared:
            if recorder := captures.recorder():
                capturing.check_recordable(recorder, compiled, fields, stream)
                allocator = recorder.allocator(allocator)
            elif stream.is_capturing:
                capturing.join_framework_capture(
                    compiled, fields, scratch, allocator, allocates_outputs=bool(missing)
                )
                context.captured.add(compiled)

        call = Call(**fields)
        given = vars(call)
        given |= compiled.blank_call
        given["stream"] = stream
        for name, spec, plain_bytes in missing:
            if plain_bytes:
                memory = DeviceMemory.allocate(allocator, plain_bytes, stream)
                given[name] = Tensor(memory, spec, memory.pointer)
            else:
                given[name] = device.empty(spec, stream=stream, allocator=allocator)
        if recorder:
            capturing.record(recorder, compiled, call, scratch, context.allocator)
        else:
            for name in self._reads:
                if stream not in given[name].memory.users:
                    given[name].memory.before_read(stream)
            for name in written:  # allocation has already ordered the new results
                given[name].memory.before_write(stream)
            self._enqueue(call, scratch)
        if self._result is None:
            return given[self._result_names[0]]
        return self._result(*[given[name] for name in self._result_names])

    def _enqueue(self, call: Call, scratch: Scratch) -> None:
        compiled, borrowed = self.compiled, None
        if compiled.scratch_bytes:
            spec = compiled.scratch_spec_for(vars(call))
            if isinstance(scratch, Tensor):
                scratch.memory.before_write(call.stream)
                call.scratch = Tensor(scratch.memory, spec, scratch.pointer)
            else:
                allocator = self._context.allocator if scratch is None else scratch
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
                compiled.open_reserve(call, self._context.allocator)
            compiled.launch(call)
        except LibraryError as error:
            error.problem = self.problem
            raise
        finally:
            if borrowed is not None:
                borrowed.release()

    # Other plans that serve a call when this one cannot. Nothing has been enqueued by then.

    def _in_place(self) -> "Plan":
        algorithm = self.algorithm if self.choice.pinned else None
        return self._context.replan(attrs.evolve(self.problem, in_place=True), algorithm)

    def _leaner(self, scratch_limit: int) -> "Plan | None":
        """The best plan within this limit, if the caller lets the algorithm change."""
        if self.choice.pinned or self._context.config.deterministic:
            return None
        try:
            return self._context.replan(
                self.problem, scratch_limit=scratch_limit, may_use_host=self.compiled.uses_host
            )
        except UnsupportedError:
            return None

    def _within_buffer(self, scratch: Tensor, needed: int) -> "Plan":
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

    def with_defaults(self, values: Mapping[str, Any]) -> Self:
        """The same plan, which takes these launch values unless a call gives others."""
        plan = copy.copy(self)
        plan._defaults, plan._usual_values = dict(values), None
        return plan

    def profile(self, *, samples: int = SAMPLES, **values: Any) -> ProfileResult:
        """Times the plan on private buffers, so that nothing of the caller's is changed.

        Args:
            samples: How many timings to take the median of.
            **values: Launch values. Any that are left out are made up.

        Returns:
            The algorithm, the seconds for one launch, and the scratch.

        Raises:
            CaptureError: A graph is being captured.
            OutOfMemoryError: The private buffers could not be allocated.
        """
        samples, context = as_int("samples", samples, 1), self._context
        pinned = copy.copy(self)
        pinned.choice = FOR_TIMING
        values = self._defaults | values
        with Bench(self.problem, context.device, context.allocator, values) as bench:
            return bench.profile(pinned, samples=samples)

    @property
    def passed_over(self) -> Mapping[str, str]:
        """Why each other candidate was not chosen."""
        return self.choice.passed_over()

    def with_its_steps(self) -> Iterator["Plan"]:
        """This plan, and every plan below it."""
        yield self
        for step in self.steps:
            yield from step.with_its_steps()

    def explain(self) -> str:
        """Text that says what was chosen, by which rule, what was passed over, and any steps."""
        return self.choice.explain(self.compiled, (step.explain() for step in self.steps))

    def __repr__(self) -> str:
        return f"<Plan {self.algorithm} for {self.problem}>"
