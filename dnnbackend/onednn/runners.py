"""Turns a function that writes a schedule into a `Runner`."""

import contextlib
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from dnnbackend import (
    Allocator,
    Call,
    Feature,
    Problem,
    Runner,
    Stream,
    Tensor,
    TensorSpec,
    UnsupportedError,
)
from dnnbackend.binding import delaying_forks
from dnnbackend.extend import AddressLaunch, Packing
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.execution import Executable
from dnnbackend.onednn.schedule import InNumPy, Place, Schedule

log = logging.getLogger("dnnbackend")

_Result = TypeVar("_Result")

Write = Callable[[Schedule, Any], None]  # adds the steps that solve a problem

# A schedule reorders an operand that a primitive cannot take as it is.
ANY_STRIDES: frozenset[str] = frozenset({Feature.CHANNELS_LAST, Feature.STRIDED, Feature.UNALIGNED})


def _planning(library: OneDnn, threads: int, work: Callable[[], _Result]) -> _Result:
    """oneDNN plans for the current number of threads, under a lock that a child could not take."""
    with delaying_forks:
        return library.threads.run(threads, work)


class _Launcher:
    """A primitive is made for one number of threads, so this keeps a version for each."""

    def __init__(self, planned: Schedule, write_again: Callable[[], Schedule]) -> None:
        self._library, self._threads = planned.library, planned.library.threads
        self._write_again = write_again
        self._planned = self._compiled(planned)
        self._by_threads = {planned.threads: self._planned}

    def _compiled(self, schedule: Schedule) -> Executable:
        return _planning(self._library, schedule.threads, lambda: Executable(schedule))

    def _for_threads(self, count: int) -> Executable:
        """The planned version stays, with its threads, if the new one needs other memory."""
        planned, executable = self._planned.schedule, self._planned
        with contextlib.suppress(UnsupportedError):
            other = self._write_again()
            is_alike = (other.packing, other.slots) == (planned.packing, planned.slots)
            if is_alike and other.scratch_bytes <= planned.scratch_bytes:
                executable = self._compiled(other)
        return self._by_threads.setdefault(count, executable)

    def run(self, _: Stream, addresses: Sequence[int], call: Call | None = None) -> None:
        count = self._threads.usable()
        executable = self._by_threads.get(count) or self._for_threads(count)
        self._threads.run(executable.schedule.threads, executable.run, addresses, call)


def _launch(
    problem: Problem, planned: Schedule, write_again: Callable[[], Schedule]
) -> Callable[[Call], None]:
    run = _Launcher(planned, write_again).run
    if not any(isinstance(step, InNumPy) for step in planned.steps):
        return AddressLaunch(problem, run)
    addresses = operator.attrgetter(*(f"{name}.pointer" for name in ("scratch", *planned.slots)))
    return lambda call: run(call.stream, addresses(call), call)


def _written(
    library: OneDnn,
    operands: Mapping[str, TensorSpec],
    write: Callable[[Schedule], None],
    constant: str | None = None,
) -> Schedule:
    def work() -> Schedule:
        write(schedule := Schedule(library, operands, constant))
        return schedule

    return _planning(library, library.threads.usable(), work)


def _packing(library: OneDnn, problem: Problem, write: Write, operand: str) -> Packing | None:
    def written() -> Schedule:
        return _written(library, problem.operands, lambda each: write(each, problem), operand)

    try:
        schedule = written()
    except UnsupportedError:
        return None
    assert schedule.packing is not None
    given, wanted = schedule.packing

    def reordering() -> Schedule:
        specs = {operand: problem.operands[operand], "packed": TensorSpec([wanted.nbytes], "uint8")}
        return _written(library, specs, lambda each: each.copy(given, Place("packed", 0, wanted)))

    def pack(source: Tensor, packed: Tensor, stream: Stream, allocator: Allocator) -> None:
        reorder = reordering()
        scratch = stream.device.empty([reorder.scratch_bytes], "uint8", allocator=allocator)
        _Launcher(reorder, reordering).run(
            stream, (scratch.pointer, source.pointer, packed.pointer)
        )

    launch = _launch(problem, schedule, written)
    return Packing(operand, (given, wanted), wanted.nbytes, pack, launch, schedule.scratch_bytes)


def offer(
    library: OneDnn,
    name: str,
    problem: Problem,
    write: Write,
    handles: Iterable[str],
    *,
    packs: str | None = None,
    **declared: Any,
) -> Iterator[Runner]:
    """The runner, unless it does not handle the problem or oneDNN declines a primitive.

    `packs` names the operand that a program should pack once, if it is constant.
    """
    if not problem.features <= (handles := frozenset(handles)):
        return

    def written() -> Schedule:
        return _written(library, problem.operands, lambda each: write(each, problem))

    try:
        schedule = written()
    except UnsupportedError as error:
        log.debug("%s is not offered for %s: %s", name, problem, error)
        return
    yield Runner(
        name,
        prepare=lambda: _launch(problem, schedule, written),
        scratch_bytes=schedule.scratch_bytes,
        handles=handles,
        deterministic=True,
        packing=(lambda: _packing(library, problem, write, packs)) if packs else None,
        **declared,
    )
