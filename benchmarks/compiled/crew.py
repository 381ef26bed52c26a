"""Runs the tasks side by side, and pauses them all while it times one heat."""

import collections
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from benchmarks.compiled.worker import Settings, Task, serve
from benchmarks.sweep.entries import Record

Heat = Sequence[Task]  # the sides of one comparison, which are timed in turns

_TURNS = 3
_DRAIN_SECONDS = 0.03  # for the work that the paused processes have left on the GPU
_POLL_SECONDS = 0.05
_TURN_TIMEOUT = 60  # seconds
_ALIVE_PER_WORKER = 2.5  # a process that waits for its heat still holds memory
_AFTERWARDS = "profile", "explain"


class _Process:
    def __init__(self, task: Task, settings: Settings, folder: Path, cores: list[int]) -> None:
        self.task, self.cores = task, cores
        self.records = {name: Record(contender=name) for name in task.contenders}
        self.is_ready = False
        self.requests = list(_AFTERWARDS)
        context = multiprocessing.get_context("forkserver")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, task, settings, folder, cores))
        self._process.start()
        theirs.close()

    @property
    def is_alive(self) -> bool:
        return not self.pipe.closed

    def signal(self, number: int) -> None:
        for send in os.kill, os.killpg:  # at first it has no group of its own
            with contextlib.suppress(ProcessLookupError):
                send(self._process.pid, number)

    def end(self, cause: str = "") -> None:
        """`cause` becomes the failure of each contender that has not been timed."""
        if self.is_alive:
            self.signal(signal.SIGKILL)
            self.pipe.close()
            for record in self.records.values():
                if "samples" not in record:
                    record.setdefault("failure", cause)

    def ask(self, request: str) -> None:
        with contextlib.suppress(OSError):  # `receive` will say why
            self.pipe.send(request)

    def receive(self) -> None:
        try:
            if self.pipe.poll(_TURN_TIMEOUT):
                self.records, self.is_ready = self.pipe.recv(), True
            else:
                self.end(f"a turn took over {_TURN_TIMEOUT} s")
        except (EOFError, OSError):
            self._process.join(1)
            self.end(f"the process ended, with status {self._process.exitcode}")


@attrs.define
class Crew:
    """`workers` processes compile at once, each on an equal share of the cores."""

    settings: Settings
    workers: int
    _pauses: list[tuple[float, float]] = attrs.field(factory=list, init=False)
    _started: dict[Task, _Process] = attrs.field(factory=dict, init=False)

    def _alive(self) -> list[_Process]:
        return [each for each in self._started.values() if each.is_alive]

    def _shares(self) -> list[list[int]]:
        cores = sorted(os.sched_getaffinity(0))
        size = max(1, len(cores) // self.workers)
        return [
            [cores[(worker * size + at) % len(cores)] for at in range(size)]
            for worker in range(self.workers)
        ]

    def _start_some(self, waiting: collections.deque[Task], folder: Path) -> None:
        free, alive = self._shares(), self._alive()
        for each in alive:
            if not each.is_ready:
                free.remove(each.cores)
        room = int(_ALIVE_PER_WORKER * self.workers) - len(alive)
        for cores in free[: min(room, len(waiting))]:
            task, own = waiting.popleft(), Path(tempfile.mkdtemp(dir=folder))
            self._started[task] = _Process(task, self.settings, own, cores)

    @contextlib.contextmanager
    def quiet(self, sides: list[_Process]) -> Iterator[None]:
        """Pauses all the other processes."""
        others, began = [each for each in self._alive() if each not in sides], time.monotonic()
        try:
            for each in others:
                each.signal(signal.SIGSTOP)
            time.sleep(_DRAIN_SECONDS)
            yield
        finally:
            for each in others:
                each.signal(signal.SIGCONT)
            self._pauses.append((began, time.monotonic()))

    def _time(self, sides: list[_Process]) -> None:
        if not any(each.is_alive for each in sides):
            return
        with self.quiet(sides):
            for side in sides * _TURNS:
                if side.is_alive:
                    side.ask("time")
                    side.receive()

    def _unpaused(self, began: float, ended: float) -> float:
        lost = sum(max(0, min(ended, end) - max(began, start)) for start, end in self._pauses)
        return ended - began - lost

    def _records(self, side: _Process) -> Iterator[Record]:
        task = side.task
        for record in side.records.values():
            record = {"case": str(task.case), "is_frozen": task.is_frozen, **record}
            if "compiling" in record:
                record["first"] = self._unpaused(*record.pop("compiling"))
            for clock, variants in record.pop("samples", {}).items():
                medians = {name: statistics.median(each) for name, each in variants.items()}
                record[clock], record[f"{clock}_variants"] = min(medians.values()), medians
                record[f"{clock}_least"] = min(map(min, variants.values()))
            yield record

    def _carry_on(self, side: _Process) -> None:
        if side.requests and side.is_alive:
            side.ask(side.requests.pop(0))
        else:
            side.end()

    def _listen(self, timed: set[_Process], seconds: float) -> list[_Process]:
        """Waits for the busy processes, and returns those that have answered."""
        busy = {each.pipe: each for each in self._alive() if not each.is_ready or each in timed}
        answered = [busy.pop(pipe) for pipe in multiprocessing.connection.wait(busy, seconds)]
        for each in answered:
            each.receive()
        if time.monotonic() >= self.settings.deadline:
            for each in busy.values():
                each.end("the deadline came first")
        return answered

    def records(self, heats: Sequence[Heat]) -> Iterator[list[Record]]:
        """Yields a task's records when it has been timed, and again whenever they have grown."""
        waiting = collections.deque(task for heat in heats for task in heat)
        untimed, timed = list(heats), set[_Process]()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                while untimed or self._alive():
                    grown = [each for each in self._listen(timed, _POLL_SECONDS) if each in timed]
                    if not (is_late := time.monotonic() >= self.settings.deadline):
                        self._start_some(waiting, Path(folder))
                    for heat in list(untimed):
                        sides = [self._started[task] for task in heat if task in self._started]
                        is_compiling = any(each.is_alive and not each.is_ready for each in sides)
                        if not is_compiling and (is_late or len(sides) == len(heat)):
                            untimed.remove(heat)
                            self._time(sides)
                            timed.update(sides)
                            grown += sides
                            break  # to fill the cores that have come free meanwhile
                    for each in grown:
                        yield list(self._records(each))
                        self._carry_on(each)
            finally:
                for each in self._alive():
                    each.end()
