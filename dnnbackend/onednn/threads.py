"""How many OpenMP threads oneDNN gets, and what a fork does to them.

GNU OpenMP keeps a pool of workers for each thread that has called it. A forked child inherits that
pool without its workers, and would wait for them for ever. So we release the pool before a fork.
Where that was not possible, the thread that may have such a pool computes alone.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

_Result = TypeVar("_Result")

_SOFT_PAUSE = 1
_FORKED_WITHOUT_EXEC = 0x40  # in the flags of /proc/PID/stat


def _loaded_runtimes() -> list[ctypes.CDLL]:
    """PyTorch's copy is in the global scope, and oneDNN's need not be."""
    found = [ctypes.CDLL(None)]
    with contextlib.suppress(OSError):
        found.append(ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD))
    return [each for each in found if hasattr(each, "GOMP_parallel")]


def _is_forked() -> bool:
    with contextlib.suppress(OSError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    return False


_bereft: set[int | None] = set()  # the threads whose pool may have lost its workers


def _release_pool() -> None:
    if threading.get_ident() not in _bereft:
        for runtime in _loaded_runtimes():
            if hasattr(runtime, "omp_pause_resource_all"):  # from GCC 9 on
                runtime.omp_pause_resource_all(_SOFT_PAUSE)


def _note_unreleased_pool() -> None:
    if not all(hasattr(each, "omp_pause_resource_all") for each in _loaded_runtimes()):
        _bereft.add(threading.get_ident())


@functools.cache
def watch_forks() -> None:
    """A fork before this call released nothing."""
    if _is_forked() and _loaded_runtimes():
        _bereft.add(threading.main_thread().ident)
    os.register_at_fork(before=_release_pool, after_in_child=_note_unreleased_pool)


class Threads:
    """The calling thread's OpenMP setting, which `torch.set_num_threads` changes too.

    oneDNN divides its work by that setting. With fewer threads it skips some, or waits for ever.
    """

    def __init__(self, dll: ctypes.CDLL) -> None:
        self.setting: Callable[[], int] = lambda: 1  # for a build without OpenMP
        self._runtime: ctypes.CDLL | None = None
        self._limit = 1
        if hasattr(dll, "omp_get_max_threads"):
            # As the dynamic linker did for oneDNN, look in the global scope first.
            scope = ctypes.CDLL(None)
            self._runtime = runtime = scope if hasattr(scope, "omp_get_max_threads") else dll
            self.setting = runtime.omp_get_max_threads
            if runtime.omp_get_max_active_levels():
                self._limit = runtime.omp_get_thread_limit()

    def usable(self) -> int:
        """How many the calling thread should ask for, and can be sure to get."""
        return 1 if threading.get_ident() in _bereft else min(self.setting(), self._limit)

    def run(self, count: int, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Calls `work` with exactly this many threads."""
        if (runtime := self._runtime) is None:
            return work(*arguments)
        if count > 1 and threading.get_ident() in _bereft:  # a plan that cannot do with one
            with ThreadPoolExecutor(1) as fresh:
                return fresh.submit(self.run, count, work, *arguments).result()
        setting, is_dynamic = self.setting(), runtime.omp_get_dynamic()
        if count == setting and not is_dynamic:
            return work(*arguments)
        try:
            runtime.omp_set_num_threads(count)
            runtime.omp_set_dynamic(0)
            return work(*arguments)
        finally:
            runtime.omp_set_num_threads(setting)
            runtime.omp_set_dynamic(is_dynamic)
