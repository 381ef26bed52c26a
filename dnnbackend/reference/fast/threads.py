"""Spreads work over threads. They run in parallel because NumPy releases the GIL to compute."""

import _thread
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from dnnbackend.interrupts import always

MOST_THREADS = 4  # each needs the GIL between its NumPy calls

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def thread_count() -> int:
    """The usable cores, capped by `MOST_THREADS` and by the variables that NumPy's BLAS obeys."""
    count = min(len(os.sched_getaffinity(0)), MOST_THREADS)
    for name in "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS":
        text = os.environ.get(name, "").partition(",")[0].strip()
        if text.isdecimal() and int(text) > 0:
            return min(int(text), count)
    return count


class _Helpers:
    """Threads that each run one task, and that an interrupted caller can still wait for.

    Ctrl-C within `Thread.start` can leave a thread blocked for ever, and within `Thread.join` can
    mark a running one as finished. Signals reach only the main thread, so a low-level supervisor
    thread starts the helpers and waits for them.
    """

    def __init__(self, task: Callable[[], None], count: int) -> None:
        self._task = task
        # NumPy keeps its settings in context variables, so each thread gets a copy of ours.
        self._threads = [
            threading.Thread(target=contextvars.copy_context().run, args=[self._help])
            for _ in range(count)
        ]
        self._started: list[threading.Thread] = []
        self._supervisor: list[int] = []  # its id, once it has started
        self._helper_ended = queue.SimpleQueue[None]()
        self._all_ended = False
        self._wake_caller = queue.SimpleQueue[None]()

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # the system cannot start another thread
            # A single C call starts the thread and records its id, so no interrupt can separate
            # the two, as it could with `append(start_new_thread(...))`.
            self._supervisor.extend(map(_thread.start_new_thread, [self._supervise], [()]))

    def join(self) -> None:
        while self._supervisor and not self._all_ended:
            self._wake_caller.get()
        for thread in self._started:
            thread.join()

    def _help(self) -> None:
        try:
            self._task()
        finally:
            self._helper_ended.put(None)

    def _supervise(self) -> None:
        with contextlib.suppress(RuntimeError, MemoryError):
            while self._threads:
                thread = self._threads.pop()
                thread.start()
                self._started.append(thread)
        for _ in self._started:
            self._helper_ended.get()
        self._all_ended = True
        self._wake_caller.put(None)


def in_threads(
    work: Callable[[_Item], _Result], items: Sequence[_Item], most: int = MOST_THREADS
) -> list[_Result]:
    """Maps `work` over `items`, in order. No thread outlives the call, even after an interrupt."""
    count = min(thread_count(), most, len(items))
    if count < 2:
        return [work(item) for item in items]
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []
    remaining = iter(range(len(items)))

    def work_on_items() -> None:
        for index in remaining:
            if errors:
                break
            results[index] = work(items[index])

    def run_helper() -> None:
        try:
            work_on_items()
        except BaseException as error:
            errors.append(error)

    helpers = _Helpers(run_helper, count - 1)

    def run_caller() -> None:
        helpers.start()
        work_on_items()

    def stop() -> None:
        for _ in remaining:  # drain it, so that no item starts after an error or interrupt
            pass
        helpers.join()

    always(run_caller, stop)
    if errors:
        raise errors.pop(0)
    return [results[index] for index in range(len(items))]
