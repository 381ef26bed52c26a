"""The threads of NumPy's BLAS, where that is OpenBLAS. Any other counts as having one."""

import contextlib
import ctypes
import functools
import importlib
import threading
from collections.abc import Callable, Iterator

_SPELLINGS = "scipy_openblas_{}_num_threads64_", "openblas_{}_num_threads"  # in wheels; elsewhere

_lock = threading.Lock()
_held: list[int] = []  # the usual count, once for each caller that is within `one_thread`


@functools.cache
def _controls() -> tuple[Callable[[], int], Callable[[int], object]]:
    # A symbol is also looked up in a library's dependencies.
    with contextlib.suppress(ImportError, OSError):
        numpy = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
        for spelling in _SPELLINGS:
            if hasattr(numpy, spelling.format("get")):
                return numpy[spelling.format("get")], numpy[spelling.format("set")]
    return lambda: 1, lambda count: None


def _usual_count() -> int:
    return _held[0] if _held else _controls()[0]()


def thread_count() -> int:
    with _lock:
        return _usual_count()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """OpenBLAS has one setting for the whole process. The last caller to leave restores it."""
    _, set_count = _controls()
    with _lock:
        _held.append(_usual_count())
    try:
        set_count(1)
        yield
    finally:
        with _lock:
            count = _held.pop()
            if not _held:
                set_count(count)
