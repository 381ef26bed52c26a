"""Lists a convolution's solutions both with and without MIOpen's find database.

Where the database has a record, the immediate API lists only the winners that it names. Those may
all be incorrect, denied or over the scratch limit, so MIOpen's estimated list follows them.
"""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Iterator
from typing import Protocol

from dnnbackend.errors import LibraryError, UnsupportedError
from dnnbackend.interrupts import ensuring
from dnnbackend.locks import new_lock
from dnnbackend.rocm import install
from dnnbackend.rocm.api import ConvSolution, Status
from dnnbackend.rocm.user_files import database_folder

# miopen::debug::testing_find_db_enabled. The library exports it, but miopen.h has no such switch.
_SWITCH = "_ZN6miopen5debug23testing_find_db_enabledE"

_switch_lock = new_lock()


class Query(Protocol):
    """Lists solutions. With `capture_stderr`, an error includes the reason that MIOpen printed."""

    def __call__(self, capture_stderr: bool) -> list[ConvSolution]: ...


@functools.cache
def _switch() -> ctypes.c_bool:
    miopen = install.load().miopen
    return ctypes.c_bool.in_dll(miopen.dll, _SWITCH) if miopen.has(_SWITCH) else ctypes.c_bool(True)


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Within this block, MIOpen neither reads nor writes its find database."""
    with _switch_lock:
        enabled = _switch()
        before = enabled.value
        with ensuring(lambda: setattr(enabled, "value", before)):
            enabled.value = False
            yield


def _estimated(query: Query) -> list[ConvSolution]:
    with disabled():
        try:
            return query(capture_stderr=False)
        except LibraryError:
            return query(capture_stderr=True)  # again, to get the error's reason


def _disable_permanently() -> None:
    """Stops using the database in this process: each query of a locked one waits for a minute."""
    with _switch_lock:
        was_enabled = _switch().value
        _switch().value = False
    if was_enabled:
        message = f"MIOpen cannot use its find database in {database_folder()}; going on without it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def solutions(query: Query) -> Iterator[ConvSolution]:
    """Yields the recorded solutions, and then, lazily, the estimated ones. Each list is best first.

    Raises `UnsupportedError` with MIOpen's reason if it can give neither list.
    """
    recorded = None
    with _switch_lock, contextlib.suppress(LibraryError):
        recorded = query(capture_stderr=False)
    yield from recorded or ()
    try:
        estimated = _estimated(query)
    except LibraryError as error:
        if recorded or error.status == Status.NOT_IMPLEMENTED:  # it knows no solver
            return
        raise UnsupportedError(f"MIOpen could not list its algorithms: {error}") from error
    if recorded is None and estimated:
        _disable_permanently()
    yield from estimated
