"""How many OpenMP threads oneDNN gets, and what a fork does to them.

GNU OpenMP keeps a pool of workers for each thread that has called it. A forked child inherits that
pool without its workers, and would wait for them for ever. So we release the pool before a fork.
Where that was not possible, the thread that may have such a pool computes alone.
"""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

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


# The threads whose pool may have lost its workers. A fork before this import released nothing.
_bereft = {threading.main_thread().ident} if _is_forked() and _loaded_runtimes() else set()


def _release_pool() -> None:
    if threading.get_ident() not in _bereft:
        for runtime in _loaded_runtimes():
            if hasattr(runtime, "omp_pause_resource_all"):  # from GCC 9 on
                runtime.omp_pause_resource_all(_SOFT_PAUSE)


def _note_unreleased_pool() -> None:
    if not all(hasattr(each, "omp_pause_resource_all") for each in _loaded_runtimes()):
        _bereft.add(threading.get_ident())


os.register_at_fork(before=_release_pool, after_in_child=_note_unreleased_pool)


def usable(threads: int) -> int:
    """How many of them the calling thread can safely ask for."""
    return 1 if _bereft and threading.get_ident() in _bereft else threads


class Threads:
    """The calling thread's OpenMP setting, which `torch.set_num_threads` changes too."""

    def __init__(self, dll: ctypes.CDLL) -> None:
        self.setting: Callable[[], int] = lambda: 1  # for a build without OpenMP
        self._set: Callable[[int], None] = lambda count: None
        if hasattr(dll, "omp_get_max_threads"):
            # As the dynamic linker did for oneDNN, look in the global scope first.
            scope = ctypes.CDLL(None)
            runtime = scope if hasattr(scope, "omp_get_max_threads") else dll
            self.setting, self._set = runtime.omp_get_max_threads, runtime.omp_set_num_threads

    @contextlib.contextmanager
    def set_to(self, count: int) -> Iterator[None]:
        before = self.setting()
        try:
            self._set(count)
            yield
        finally:
            self._set(before)
