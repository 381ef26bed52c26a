"""Shares a long pass among threads. NumPy lets go of the interpreter while it computes."""

import _thread
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from dnnbackend.interrupts import always

MOST_THREADS = 4  # each needs the interpreter between its NumPy calls

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def thread_count() -> int:
    """The cores that this process may use, or fewer by the variables that NumPy's BLAS obeys."""
    count = min(len(os.sched_getaffinity(0)), MOST_THREADS)
    for name in "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS":
        if (text := os.environ.get(name, "").partition(",")[0].strip()).isdecimal() and int(text):
            return min(int(text), count)
    return count


class _Helpers:
    """Threads that each run one task, and that an interrupted caller can still wait for.

    Ctrl-C within `Thread.start` can leave a thread blocked for ever, and within `Thread.join` can
    mark a running one as finished. Signals reach only the main thread, so a bare supervisor thread
    does the starting and the waiting.
    """

    def __init__(self, task: Callable[[], None], count: int) -> None:
        self._task = task
        # NumPy keeps its settings in the context.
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
        with contextlib.suppress(RuntimeError):  # the system has no more threads to give
            # One call of C both starts the thread and notes it: no interrupt can come between.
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
                (thread := self._threads.pop()).start()
                self._started.append(thread)
        for _ in self._started:
            self._helper_ended.get()
        self._all_ended = True
        self._wake_caller.put(None)


def in_threads(
    work: Callable[[_Item], _Result], items: Sequence[_Item], most: int = MOST_THREADS
) -> list[_Result]:
    """The results, in order. No thread outlives the call, even one that is interrupted."""
    count = min(thread_count(), most, len(items))
    if count < 2:
        return [work(item) for item in items]
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []
    waiting = iter(range(len(items)))

    def take_turns() -> None:
        for index in waiting:
            if errors:
                break
            results[index] = work(items[index])

    def help_out() -> None:
        try:
            take_turns()
        except BaseException as error:
            errors.append(error)

    helpers = _Helpers(help_out, count - 1)

    def share() -> None:
        helpers.start()
        take_turns()

    def stop() -> None:
        for _ in waiting:  # after an error or an interrupt, nobody takes another item
            pass
        helpers.join()

    always(share, stop)
    if errors:
        raise errors.pop(0)
    return [results[index] for index in range(len(items))]
