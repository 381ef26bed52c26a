"""Enqueues a program on tensors that fit it: as a graph, step by step, or into a capture."""

import contextlib
import logging
from collections.abc import Mapping

from dnnbackend.errors import CaptureError
from dnnbackend.locks import new_lock
from dnnbackend.ops.methods import Scratch
from dnnbackend.planning import capturing
from dnnbackend.planning.planner import Planner
from dnnbackend.planning.runner import Call
from dnnbackend.programs.graphs import Graphs
from dnnbackend.programs.listing import Listing, has_reserve
from dnnbackend.programs.routine import Routine
from dnnbackend.runtime import captures
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.graph import Recorder
from dnnbackend.runtime.imports import ForeignMemory, loans_among
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

log = logging.getLogger("dnnbackend")


class Launcher:
    def __init__(self, listing: Listing, planner: Planner, is_frozen: bool) -> None:
        self.routine = routine = Routine.of(listing, planner)
        self.live_constants = {} if is_frozen else listing.constants
        self._device, self._allocator = planner.device, planner.allocator
        self._results = listing.results
        self._frozen_constants = listing.constants if is_frozen else {}
        self._borrowed = loans_among({each.memory for each in self.live_constants.values()})
        reserves = {step.values["reserve"].memory for step in listing.steps if has_reserve(step)}
        self._reserves = {f"reserve {at}": each for at, each in enumerate(reserves)}
        arguments = (name for name in listing.arguments if listing.writers[name])
        self._written = {*arguments, *listing.results, *self._reserves, "scratch"}
        self._reserves_lock = new_lock() if reserves else contextlib.nullcontext()
        self._uses_host = any(plan.compiled.uses_host for plan in routine.plans)
        self._graphs: Graphs | None = None
        is_logged = planner.config.log_commands  # a graph's replay would print nothing
        if routine.steps and not (self._device.is_host or self._uses_host or is_logged):
            self._graphs = Graphs(self._device, self._allocator, routine.scratch, listing.results)

    @property
    def other_bytes(self) -> int:
        """What it holds apart from the constants and the block."""
        staging = self._graphs.staging_bytes if self._graphs else 0
        return staging + sum(each.nbytes for each in self._reserves.values())

    def launch(
        self,
        tensors: dict[str, Tensor],
        stream: Stream,
        scratch: Scratch,
        loans: list[ForeignMemory],
    ) -> None:
        """Adds to `tensors` the results that it lacks."""
        allocator, recorder = self._allocator, captures.recorder()
        is_captured = recorder is not None or stream.is_capturing
        if is_captured:
            self._check_capture(recorder, tensors, stream, scratch)
        for name, spec in self._results.items():
            if name in tensors:  # graphs know addresses by position, so the order must not vary
                tensors[name] = tensors.pop(name)
            else:
                source = recorder.allocator(allocator) if recorder else allocator
                tensors[name] = self._device.empty(spec, stream=stream, allocator=source)
        if recorder:
            block = self._block(scratch, stream, recorder)
            return self._record({**tensors, **self.live_constants}, block)
        for memory in self._borrowed:
            memory.borrow_again(stream)
        loans += self._borrowed
        with self._reserves_lock:
            self._order({**tensors, **self.live_constants, **self._reserves}, stream)
            if is_captured or scratch is not None or not self._replayed(tensors, stream):
                own = {**self._frozen_constants, "scratch": self._block(scratch, stream)}
                self._order(own, stream)
                self.routine.launch(Call(**tensors, **self.live_constants, **own, stream=stream))

    def _order(self, tensors: Mapping[str, Tensor], stream: Stream) -> None:
        for name, tensor in tensors.items():
            if name in self._written:
                tensor.memory.before_write(stream)
            elif stream not in tensor.memory.users:
                tensor.memory.before_read(stream)

    def _block(self, scratch: Scratch, stream: Stream, recorder: Recorder | None = None) -> Tensor:
        if isinstance(scratch, Tensor):
            return Tensor(scratch.memory, self.routine.scratch, scratch.pointer)
        allocator: Allocator = self._allocator if scratch is None else scratch
        allocator = recorder.allocator(allocator) if recorder else allocator
        return self._device.empty(self.routine.scratch, stream=stream, allocator=allocator)

    def _replayed(self, tensors: Mapping[str, Tensor], stream: Stream) -> bool:
        """False if the program has no graphs."""
        if (graphs := self._graphs) is None:
            return False
        try:
            graphs.launch(tensors, self._written, stream, self._record_own)
        except CaptureError as error:  # it comes before any work
            log.warning("a program runs step by step, since %s", error)
            self._graphs = None
            return False
        return True

    def _record_own(self, tensors: Mapping[str, Tensor], block: Tensor) -> None:
        """`launch` orders the live constants, so the program's own graph need not."""
        self._record(tensors, block, unnoted=self.live_constants)

    def _record(
        self, tensors: Mapping[str, Tensor], block: Tensor, unnoted: Mapping[str, Tensor] = {}
    ) -> None:
        recorder = captures.recorder()
        assert recorder is not None
        used = {**tensors, **self._frozen_constants, **self._reserves, "scratch": block}
        noted = {name: recorder.note(each, name in self._written) for name, each in used.items()}
        recorder.add(self.routine.launch, Call(**noted, **unnoted), needs=self.routine)

    def _check_capture(
        self,
        recorder: Recorder | None,
        given: Mapping[str, Tensor],
        stream: Stream,
        scratch: Scratch,
    ) -> None:
        if self._uses_host:
            raise captures.refusal("a host fallback", "call the program outside the capture")
        if recorder:
            return capturing.check_recorder(recorder, stream)
        if not given.keys() >= self._results.keys():
            capturing.check_allocator(self._allocator, "results")
        if self.routine.scratch.nbytes:
            capturing.check_allocator(self._allocator if scratch is None else scratch, "scratch")
        for tensor in given.values():
            tensor.memory.expose()  # a replay may write it without our knowledge
