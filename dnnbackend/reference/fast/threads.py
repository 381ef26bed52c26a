"""Shares a long pass among threads. NumPy lets go of the interpreter while it computes."""

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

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


def in_threads(
    work: Callable[[_Item], _Result], items: Sequence[_Item], most: int = MOST_THREADS
) -> list[_Result]:
    """The results, in order. No thread outlives the call, so a process may fork at any time."""
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []
    waiting = iter(range(len(items)))

    def take_turns() -> None:
        try:
            for index in waiting:
                if errors:
                    break
                results[index] = work(items[index])
        except BaseException as error:
            errors.append(error)

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # the system has no more threads to give
            for _ in range(min(thread_count(), most) - 1):
                # NumPy keeps its settings in the context.
                helper = threading.Thread(target=contextvars.copy_context().run, args=[take_turns])
                helper.start()
                helpers.append(helper)
        take_turns()
    finally:
        for helper in helpers:
            helper.join()
    if errors:
        raise errors.pop(0)
    return [results[index] for index in range(len(items))]
