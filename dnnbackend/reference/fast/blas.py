"""The threads of NumPy's BLAS, where that is OpenBLAS. Any other counts as having one."""

import contextlib
import ctypes
import functools
import importlib
import threading
from collections.abc import Callable, Iterator

from dnnbackend.interrupts import ensuring

_SPELLINGS = "scipy_openblas_{}_num_threads64_", "openblas_{}_num_threads"  # in wheels; elsewhere


@functools.cache
def _controls() -> tuple[Callable[[], int], Callable[[int], object]]:
    # A symbol is also looked up in a library's dependencies.
    with contextlib.suppress(ImportError, OSError):
        numpy = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
        for spelling in _SPELLINGS:
            if hasattr(numpy, spelling.format("get")):
                return numpy[spelling.format("get")], numpy[spelling.format("set")]
    return lambda: 1, lambda count: None


def thread_count() -> int:
    return _controls()[0]()


def _is_alone() -> bool:
    return [threading.current_thread()] == threading.enumerate()


@contextlib.contextmanager
def lend_threads() -> Iterator[int]:
    """How many threads the caller may run, while BLAS keeps to one.

    OpenBLAS has one setting for the whole process, and rounds differently under each. So it
    lends nothing while there is another thread, which might compute, fork or set it meanwhile.
    """
    if not _is_alone():
        yield 1
        return
    count, (_, set_count) = thread_count(), _controls()
    with ensuring(lambda: set_count(count)):
        set_count(1)
        yield count
