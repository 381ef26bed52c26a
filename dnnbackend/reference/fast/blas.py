"""Reads and limits the thread count of NumPy's BLAS, if that is OpenBLAS."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy  # noqa: F401, as threadpoolctl finds only libraries that are already loaded
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from dnnbackend.interrupts import ensuring


def _find_openblas() -> ThreadpoolController | None:
    """A controller of NumPy's OpenBLAS alone, or None if NumPy's BLAS is another or unknown."""
    try:
        loaded = ThreadpoolController().select(user_api="blas")
    except (OSError, UnicodeError):  # threadpoolctl cannot open or decode some library's path
        return None
    # A wheel bundles its BLAS in "<package>.libs", and SciPy's may be loaded as well as NumPy's.
    # A NumPy that is not from a wheel uses a BLAS outside all such folders.
    folders = {each.filepath: Path(each.filepath).parent.name for each in loaded.lib_controllers}
    bundled = [path for path, folder in folders.items() if folder == "numpy.libs"]
    paths = bundled or [path for path, folder in folders.items() if not folder.endswith(".libs")]
    if len(paths) != 1:
        return None
    openblas = loaded.select(filepath=paths).select(internal_api="openblas")
    return openblas if openblas.lib_controllers else None


# The search may take the dynamic loader's locks. `get_backend` delays forks during this import.
_OPENBLAS = _find_openblas()


def thread_count() -> int:
    """OpenBLAS's current thread limit. Any other BLAS counts as single-threaded."""
    return 1 if _OPENBLAS is None else _OPENBLAS.lib_controllers[0].get_num_threads() or 1


def _is_only_thread() -> bool:
    return [threading.current_thread()] == threading.enumerate()


@contextlib.contextmanager
def single_threaded() -> Iterator[int]:
    """Limits BLAS to one thread, and yields how many threads the caller may run instead.

    OpenBLAS's limit is process-wide, and its rounding depends on it. So if there is another Python
    thread, which might compute, fork or set the limit meanwhile, this changes nothing and yields 1.
    """
    if _OPENBLAS is None or not _is_only_thread():
        yield 1
        return
    [library] = _OPENBLAS.lib_controllers
    original = library.get_num_threads()

    def restore_if_interrupted() -> None:
        if library.get_num_threads() != original:
            library.set_num_threads(original)

    count = thread_count()
    # Unlike a bare `set_num_threads`, `limit` lets other threads set the limit afterwards.
    # But Ctrl-C can stop it from restoring the limit.
    with ensuring(restore_if_interrupted), _OPENBLAS.limit(limits=1):
        yield count
