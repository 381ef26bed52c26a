"""Turns a function that writes a schedule into a `Runner`."""

import contextlib
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from dnnbackend import Call, Feature, Problem, Runner, Stream, Tensor, TensorSpec, UnsupportedError
from dnnbackend.binding import delaying_forks
from dnnbackend.extend import AddressLaunch, Packing
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.execution import Executable
from dnnbackend.onednn.schedule import InNumPy, Place, Schedule
from dnnbackend.onednn.threads import usable

log = logging.getLogger("dnnbackend")

Write = Callable[[Schedule, Any], None]  # adds the steps that solve a problem

# A schedule reorders an operand that a primitive cannot take as it is.
ANY_STRIDES: frozenset[str] = frozenset({Feature.CHANNELS_LAST, Feature.STRIDED, Feature.UNALIGNED})


@contextlib.contextmanager
def _planning(library: OneDnn, threads: int) -> Iterator[None]:
    """oneDNN plans for the current number of threads, under a lock that a child could not take."""
    with delaying_forks, library.threads.set_to(threads):
        yield


class _Launcher:
    """A primitive is made for one number of threads, so this keeps a version for each."""

    def __init__(self, planned: Schedule, write_again: Callable[[], Schedule]) -> None:
        self._library, self._threads = planned.library, planned.library.threads
        self._write_again = write_again
        with _planning(self._library, planned.threads):
            self._planned = Executable(planned)
        self._by_threads = {planned.threads: self._planned}

    def _for_threads(self, count: int) -> Executable:
        """The planned version stays, with its threads, if the new one needs other memory."""
        planned, executable = self._planned.schedule, self._planned
        with contextlib.suppress(UnsupportedError), _planning(self._library, count):
            other = self._write_again()
            is_alike = (other.packing, other.slots) == (planned.packing, planned.slots)
            if is_alike and other.scratch_bytes <= planned.scratch_bytes:
                executable = Executable(other)
        return self._by_threads.setdefault(count, executable)

    def run(self, _: Stream, addresses: Sequence[int], call: Call | None = None) -> None:
        threads, setting = self._threads, self._threads.setting()
        count = usable(setting)
        executable = self._by_threads.get(count) or self._for_threads(count)
        if executable.schedule.threads == setting:
            return executable.run(addresses, call)
        with threads.set_to(executable.schedule.threads):
            executable.run(addresses, call)


def _launch(
    problem: Problem, planned: Schedule, write_again: Callable[[], Schedule]
) -> Callable[[Call], None]:
    run = _Launcher(planned, write_again).run
    if not any(isinstance(step, InNumPy) for step in planned.steps):
        return AddressLaunch(problem, run)
    addresses = operator.attrgetter(*(f"{name}.pointer" for name in ("scratch", *planned.slots)))
    return lambda call: run(call.stream, addresses(call), call)


def _written(
    library: OneDnn, problem: Problem, write: Write, constant: str | None = None
) -> Schedule:
    with _planning(library, usable(library.threads.setting())):
        write(schedule := Schedule(library, problem.operands, constant), problem)
    return schedule


def _packing(library: OneDnn, problem: Problem, write: Write, operand: str) -> Packing | None:
    def written() -> Schedule:
        return _written(library, problem, write, operand)

    try:
        schedule = written()
    except UnsupportedError:
        return None
    assert schedule.packing is not None
    given, wanted = schedule.packing

    def reordering() -> Schedule:
        specs = {operand: problem.operands[operand], "packed": TensorSpec([wanted.nbytes], "uint8")}
        with _planning(library, usable(library.threads.setting())):
            (reorder := Schedule(library, specs)).copy(given, Place("packed", 0, wanted))
        return reorder

    def pack(source: Tensor, packed: Tensor, stream: Stream) -> None:
        reorder = reordering()
        scratch = stream.device.empty([reorder.scratch_bytes], "uint8")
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
        return _written(library, problem, write)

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
