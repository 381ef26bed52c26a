"""Lists a convolution's solutions both with and without MIOpen's find database.

Where the database has a record, the immediate API lists only the winners that it names. Those may
all be unsound, denied or too hungry for scratch, so MIOpen's estimated list follows them.
"""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator

from dnnbackend.errors import LibraryError, UnsupportedError
from dnnbackend.interrupts import ensuring
from dnnbackend.locks import new_lock
from dnnbackend.rocm import install
from dnnbackend.rocm.api import ConvSolution, Status
from dnnbackend.rocm.user_files import database_folder

# miopen::debug::testing_find_db_enabled. The library exports it, but miopen.h has no such switch.
_SWITCH = "_ZN6miopen5debug23testing_find_db_enabledE"

_switching = new_lock()

Query = Callable[[bool], list[ConvSolution]]  # told whether an error must have its reason


@functools.cache
def _switch() -> ctypes.c_bool:
    miopen = install.load().miopen
    return ctypes.c_bool.in_dll(miopen.dll, _SWITCH) if miopen.has(_SWITCH) else ctypes.c_bool(True)


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """MIOpen neither reads nor writes its find database meanwhile."""
    with _switching:
        enabled = _switch()
        before = enabled.value
        with ensuring(lambda: setattr(enabled, "value", before)):
            enabled.value = False
            yield


def _estimated(query: Query) -> list[ConvSolution]:
    with switched_off():
        try:
            return query(False)
        except LibraryError:
            return query(True)  # once more, for its reason


def _give_up() -> None:
    """For the rest of the process, as each look at a locked database waits for a minute."""
    with _switching:
        was_enabled, _switch().value = _switch().value, False
    if was_enabled:
        message = f"MIOpen cannot use its find database in {database_folder()}; going on without it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def solutions(query: Query) -> Iterator[ConvSolution]:
    """Best first. The second list is asked for only when the first has not served.

    If MIOpen fails at both, `UnsupportedError` has its reason.
    """
    recorded = None
    with _switching, contextlib.suppress(LibraryError):
        recorded = query(False)
    yield from recorded or ()
    try:
        estimated = _estimated(query)
    except LibraryError as error:
        if recorded or error.status == Status.NOT_IMPLEMENTED:  # it knows no solver
            return
        raise UnsupportedError(f"MIOpen could not list its algorithms: {error}") from error
    if recorded is None and estimated:
        _give_up()
    yield from estimated
