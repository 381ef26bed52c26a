"""A compiled function, as its user calls it."""

from collections.abc import Mapping, Sequence
from typing import Any

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.methods import Operand, Scratch
from dnnbackend.ops.problem import check_operand
from dnnbackend.ops.tensor import TransformProblem
from dnnbackend.planning.operands import check_scratch_source, mismatch
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.planner import Planner
from dnnbackend.programs.constants import Frozen
from dnnbackend.programs.launcher import Launcher
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.nesting import Nesting, matched
from dnnbackend.runtime import captures
from dnnbackend.runtime.imports import ForeignMemory, hand_back, take_for_call
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor


class Program:
    """A function whose calls have been fused and planned. `support.compile` makes one.

    Threads may share it.

    Attributes:
        arguments: The spec of each argument.
        results: The spec of each result, in the order that the function gave them.
        steps: The plan of each step, in order.
        constant_bytes: The size of its frozen constants.
        scratch_bytes: The size of its block of temporaries and scratch.
    """

    def __init__(
        self, listing: Listing, nesting: Nesting, planner: Planner, is_frozen: bool, frozen: Frozen
    ) -> None:
        self._listing, self._nesting, self._planner = listing, nesting, planner
        self._device, self._frozen = planner.device, frozen
        self._launcher = Launcher(listing, planner, is_frozen)
        self._written_arguments = [name for name in listing.arguments if listing.writers[name]]
        self.arguments = tuple(listing.arguments.values())
        self.results = tuple(listing.results.values())
        self.steps = self._launcher.routine.plans
        self.scratch_bytes = self._launcher.routine.scratch.nbytes
        held = {each.memory for each in listing.constants.values()} if is_frozen else set()
        self.constant_bytes = sum(memory.nbytes for memory in held)

    @property
    def memory_bytes(self) -> int:
        """What it holds: its constants and its block, but not its arguments or results."""
        return self.constant_bytes + self.scratch_bytes + self._launcher.other_bytes

    def __call__(
        self,
        *arguments: Operand,
        out: Any = None,
        stream: Stream | None = None,
        scratch: Scratch = None,
    ) -> Any:
        """Enqueues the work.

        Args:
            *arguments: Tensors with the shapes, types and strides of the examples.
            out: Where the results go, in their own form or in a flat list. None allocates one.
            stream: By default, the device's default stream.
            scratch: An allocator, or a packed tensor of `scratch_bytes`. The program then uses
                that in place of a block of its own, and launches its steps one by one.

        Returns:
            The results, in the form that the function gave them.

        Raises:
            InvalidArgumentError: A tensor does not fit, or one that is written overlaps another.
            OutOfMemoryError: The results or the block could not be allocated.
        """
        if captures.tracers:
            captures.refuse_in_trace("call a program", "call its function")
        stream, loans = self._device.resolve_stream(stream), list[ForeignMemory]()
        try:
            tensors = self._bound_arguments(arguments, stream, loans)
            targets = {} if out is None else self._bound_targets(out, stream, loans)
            if scratch is not None:
                self._check_scratch(scratch, tensors | targets)
            # A target that the steps cannot write directly gets a copy of its result.
            copies = {
                name: self._planner.plan_as_step(TransformProblem(x=spec, y=targets[name].spec))
                for name, spec in self._listing.results.items()
                if name in targets and not _can_stand_for(targets[name], spec, tensors)
            }
            tensors |= {name: each for name, each in targets.items() if name not in copies}
            self._launcher.launch(tensors, stream, scratch, loans)
            for name, copy in copies.items():
                tensors[name] = copy(tensors[name], targets[name], stream=stream)
        finally:
            if loans:
                hand_back(loans)
        return self._nesting(map(tensors.__getitem__, self._listing.results))

    def _bound_arguments(
        self, given: Sequence[Operand], stream: Stream, loans: list[ForeignMemory]
    ) -> dict[str, Tensor]:
        if len(given) != len(self.arguments):
            raise InvalidArgumentError(
                f"the program takes {len(self.arguments)} argument(s), not {len(given)}"
            )
        tensors = {}
        for (name, spec), operand in zip(self._listing.arguments.items(), given, strict=True):
            tensors[name] = tensor = take_for_call(self._device, operand, name, stream, loans)
            if reason := mismatch(name, tensor.spec, spec, "program"):
                raise InvalidArgumentError(reason)
        if self._written_arguments:
            near = _neighbours(tensors)
            for name in self._written_arguments:
                self._check_written(name, tensors[name], near[name])
        return tensors

    def _bound_targets(
        self, out: Any, stream: Stream, loans: list[ForeignMemory]
    ) -> dict[str, Tensor]:
        results, targets, labelled = self._listing.results, {}, dict[str, Tensor]()
        given = matched(out, self._nesting, len(results))
        for at, ((name, spec), each) in enumerate(zip(results.items(), given, strict=True)):
            if each is not None:
                label = f"out (result {at})"
                target = take_for_call(self._device, each, label, stream, loans)
                if check_operand(label, target.spec, spec.shape, spec.dtype).overlaps_itself():
                    raise InvalidArgumentError(f"{label} overlaps itself: strides {target.strides}")
                self._check_written(label, target, labelled)
                targets[name] = labelled[label] = target
        return targets

    def _check_written(self, name: str, tensor: Tensor, others: Mapping[str, Tensor]) -> None:
        """The passes took every buffer to be apart from the others."""
        if tensor.memory.read_only:
            raise InvalidArgumentError(f"{name} is read-only")
        for other_name, other in (*others.items(), *self._launcher.live_constants.items()):
            if tensor.overlaps(other):
                raise InvalidArgumentError(
                    f"{name} is written, and overlaps {other_name}; give it memory of its own"
                )

    def _check_scratch(self, scratch: Scratch, tensors: Mapping[str, Tensor]) -> None:
        check_scratch_source(scratch, tensors, self._device)
        if isinstance(scratch, Tensor) and scratch.nbytes < self.scratch_bytes:
            raise InvalidArgumentError(
                f"scratch must be of at least {self.scratch_bytes:,} bytes, not {scratch.spec}"
            )

    def explain(self) -> str:
        """Text that gives each step with its algorithm, what was fused, and the memory."""
        routine = self._launcher.routine
        lines = [
            f"a program of {len(self.steps)} step(s), which holds {self.memory_bytes:,} bytes: "
            f"{self.constant_bytes:,} of constants, and a block of {self.scratch_bytes:,}"
        ]
        for number, (step, plan) in enumerate(zip(routine.steps, self.steps, strict=True), 1):
            lines += f"step {number}: {plan.problem}", f"  runs {_algorithms(plan)}"
            if plan.choice.rule_number:
                lines[-1] += f", under rule {plan.choice.rule_number}"
            if step.packing:
                lines[-1] += f", with {step.packing.operand} packed once"
            if step.replaces not in ((), (plan.problem.op.name,)):
                lines.append(f"  fused from {', '.join(step.replaces)}")
        return "\n  ".join(lines)

    def __repr__(self) -> str:
        return f"<Program of {len(self.steps)} step(s) on {self._device}>"


def _neighbours(tensors: Mapping[str, Tensor]) -> Mapping[str, Mapping[str, Tensor]]:
    """For each, the others whose span of addresses meets its own, without trying every pair."""
    spans = sorted(
        (each.pointer + each.spec.extent[0], each.pointer + each.spec.extent[1], name)
        for name, each in tensors.items()
    )
    near: dict[str, dict[str, Tensor]] = {name: {} for name in tensors}
    unended: dict[str, int] = {}
    for low, high, name in spans:
        unended = {other: end for other, end in unended.items() if end > low}
        for other in unended:
            near[name][other], near[other][name] = tensors[other], tensors[name]
        unended[name] = high
    return near


def _can_stand_for(target: Tensor, result: TensorSpec, arguments: Mapping[str, Tensor]) -> bool:
    return target.spec is result and not any(map(target.overlaps, arguments.values()))


def _algorithms(plan: Plan) -> str:
    steps = dict.fromkeys(f"{each.problem.op.name} by {_algorithms(each)}" for each in plan.steps)
    return f"{plan.algorithm} ({'; '.join(steps)})" if steps else plan.algorithm
