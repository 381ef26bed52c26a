"""MIOpen's reasons for its errors, which it gives only by writing them to stderr."""

import contextlib
import os
import re
from collections.abc import Callable
from typing import TypeVar

from dnnbackend.errors import LibraryError
from dnnbackend.interrupts import always
from dnnbackend.locks import new_lock

_STDERR = 2
# Such as "MIOpen Error: host:/src/ocl/convolutionocl.cpp:1070: The supplied solution id ...".
_ERROR_LINE = re.compile(rb"^MIOpen Error: (?:\S+:\d+: )?(.*)\n?", re.MULTILINE)

_redirecting = new_lock()
_Result = TypeVar("_Result")


def explained(query: Callable[[], _Result]) -> _Result:
    """Moves MIOpen's reason from stderr into the `LibraryError`. Other output is only delayed.

    The whole process's stderr is held back meanwhile, and a process that another thread starts
    in that moment loses its own. So this is for short queries that are expected to fail.
    """
    reasons: list[bytes] = []
    try:
        with _redirecting:
            return _with_stderr_held_back(query, reasons)
    except LibraryError as error:
        if not reasons:
            raise
        detail = f"{error.detail}: {reasons[-1].decode(errors='replace')}"
        raise LibraryError(error.function, error.status, detail) from None


def _with_stderr_held_back(query: Callable[[], _Result], reasons: list[bytes]) -> _Result:
    try:
        descriptor = os.dup(_STDERR)
    except OSError:  # it is closed
        return query()
    with open(descriptor, "wb", 0) as stderr, open(os.memfd_create("stderr"), "r+b") as held:

        def redirect_and_ask() -> _Result:
            os.dup2(held.fileno(), _STDERR)
            return query()

        try:
            return always(redirect_and_ask, lambda: os.dup2(descriptor, _STDERR))
        finally:
            held.seek(0)
            reasons += _ERROR_LINE.findall(text := held.read())
            with contextlib.suppress(OSError):  # as MIOpen would not mind a broken pipe either
                stderr.write(_ERROR_LINE.sub(b"", text))
