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

_redirect_lock = new_lock()
_Result = TypeVar("_Result")


def with_error_reason(query: Callable[[], _Result]) -> _Result:
    """Runs `query`, and moves MIOpen's error text from stderr into its `LibraryError`.

    This redirects the whole process's stderr. Other output is written afterwards, but a process
    that another thread starts meanwhile loses its stderr. So use it only for short queries that
    are expected to fail.
    """
    reasons: list[bytes] = []
    try:
        with _redirect_lock:
            return _with_stderr_captured(query, reasons)
    except LibraryError as error:
        if not reasons:
            raise
        detail = f"{error.detail}: {reasons[-1].decode(errors='replace')}"
        raise LibraryError(error.function, error.status, detail) from None


def _with_stderr_captured(query: Callable[[], _Result], reasons: list[bytes]) -> _Result:
    try:
        descriptor = os.dup(_STDERR)
    except OSError:  # it is closed
        return query()
    with (
        open(descriptor, "wb", buffering=0) as stderr,
        open(os.memfd_create("stderr"), "r+b") as captured,
    ):

        def redirect_and_ask() -> _Result:
            os.dup2(captured.fileno(), _STDERR)
            return query()

        try:
            return always(redirect_and_ask, lambda: os.dup2(descriptor, _STDERR))
        finally:
            captured.seek(0)
            text = captured.read()
            reasons += _ERROR_LINE.findall(text)
            with contextlib.suppress(OSError):  # MIOpen would ignore a broken pipe too
                stderr.write(_ERROR_LINE.sub(b"", text))
