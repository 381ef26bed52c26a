"""Shares one device among worker processes: all prepare at once, and then each times in turn."""

import collections
import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import dnnbackend as dnn
from benchmarks.sweep.entries import Entry, Record
from benchmarks.sweep.worker import Settings, serve
from dnnbackend.conformance.child import Child, ChildLostError

_ROUND_SECONDS = 8  # long beside a compile, since a round waits for its last entry
_STARTING_SECONDS = 120
_OUT_OF_MEMORY = re.compile("out ?of ?memory", re.IGNORECASE)


class _Seat:
    """A worker process, which is replaced when it is lost, and what it holds."""

    def __init__(self, config: dnn.Config, settings: Settings, timeout: float) -> None:
        self.child, self._timeout = Child(config, partial(serve, settings)), timeout
        self.prepared: list[Entry] = []
        self.timed: list[tuple[Entry, Record]] = []
        self._is_running = False

    def start(self) -> None:
        if not self._is_running:
            self.child.ask(("start",), _STARTING_SECONDS)
            self._is_running = True

    def ask(self, *request: Any) -> Any:
        self.start()
        try:
            return self.child.ask(request, self._timeout)
        except ChildLostError:
            self._is_running = False
            raise


def _why(lost: ChildLostError) -> str:
    return f"{lost.cause}, {lost.announced}" if lost.announced else lost.cause


class Crew:
    """The workers. `timeout` is for one step of preparing or timing an entry."""

    def __init__(self, config: dnn.Config, settings: Settings, timeout: float) -> None:
        self._seats = [_Seat(config, settings, timeout) for _ in range(settings.workers)]
        self._threads = ThreadPoolExecutor(settings.workers)
        self._waiting: collections.deque[Entry] = collections.deque()
        self._retried: set[Entry] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._waiting.clear()
        self._threads.shutdown(wait=False)
        for seat in self._seats:
            seat.child.stop()

    def _all(self, function: Callable[[_Seat], Any]) -> list[Any]:
        return list(self._threads.map(function, self._seats))

    def _requeue(self, seat: _Seat) -> None:
        """What a lost worker had prepared is not to blame."""
        self._waiting.extendleft(seat.prepared)
        seat.prepared = []

    def _prepare(self, end: float, full: list[_Seat], seat: _Seat) -> list[Record]:
        """Gives the worker entries until the round ends. Returns the failure, if it was lost."""
        entry = None
        try:
            seat.ask("release")
            while time.monotonic() < end and 2 * len(full) <= len(self._seats):
                if not seat.ask("has_room"):
                    full.append(seat)
                    break
                try:
                    entry = self._waiting.popleft()
                except IndexError:
                    break
                seat.ask("prepare", entry)
                seat.prepared.append(entry)
                entry = None
        except ChildLostError as lost:
            # Blame some entry in any case, so that the run ends even if no worker can start.
            with contextlib.suppress(IndexError):
                entry = entry or (seat.prepared or self._waiting).pop()
            self._requeue(seat)
            return [entry.record(failure=_why(lost))] if entry else []
        return []

    def _time(self, seat: _Seat) -> Iterator[Record]:
        while seat.prepared:
            entry = seat.prepared.pop(0)
            try:
                record = seat.ask("time_next")
            except ChildLostError as lost:
                self._requeue(seat)
                record = entry.record(failure=_why(lost))
            if _OUT_OF_MEMORY.search(record["failure"] or "") and entry not in self._retried:
                self._retried.add(entry)  # the other workers may have had the memory
                self._waiting.append(entry)
            else:
                seat.timed.append((entry, record))
                yield record

    def rounds(self, entries: Sequence[Entry], deadline: float) -> Iterator[Iterator[Record]]:
        """Each round's records. No entry is begun after the deadline."""
        self._waiting.extend(entries)
        self._all(_Seat.start)
        while self._waiting and (now := time.monotonic()) < deadline:
            failures = self._all(partial(self._prepare, min(now + _ROUND_SECONDS, deadline), []))
            yield self._round(failures)

    def _round(self, failures: list[list[Record]]) -> Iterator[Record]:
        for seat, failed in zip(self._seats, failures, strict=True):
            yield from failed
            yield from self._time(seat)

    def profile(self, under: float, deadline: float) -> None:
        """Adds kernels to the records whose ratio is under a limit, the worst first.

        This comes after all timing, since a profiler may slow its process for good. Each worker
        takes the entries that it timed, whose kernels it has compiled.
        """

        def one(seat: _Seat) -> None:
            slow = [pair for pair in seat.timed if pair[1]["ratio"] and pair[1]["ratio"] < under]
            for entry, record in sorted(slow, key=lambda pair: pair[1]["ratio"]):
                if time.monotonic() > deadline:
                    return
                try:
                    record |= seat.ask("profile", entry)
                except ChildLostError as lost:
                    record["kernels_failure"] = _why(lost)
                    return

        self._all(one)
