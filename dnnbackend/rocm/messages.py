"""MIOpen's reasons for its errors, which it gives only by writing them to stderr."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator

from dnnbackend.errors import LibraryError

_STDERR = 2
# Such as "MIOpen Error: host:/src/ocl/convolutionocl.cpp:1070: The supplied solution id ...".
_ERROR_LINE = re.compile(rb"^MIOpen Error: (?:\S+:\d+: )?(.*)\n?", re.MULTILINE)

_redirecting = threading.RLock()


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Moves MIOpen's reason from stderr into the `LibraryError`. Other output is only delayed.

    The whole process's stderr is held back meanwhile, and a process that another thread starts
    in that moment loses its own. So this is for short queries that are expected to fail.
    """
    reasons: list[bytes] = []
    try:
        with _redirecting, _held_back(reasons):
            yield
    except LibraryError as error:
        if not reasons:
            raise
        detail = f"{error.detail}: {reasons[-1].decode(errors='replace')}"
        raise LibraryError(error.function, error.status, detail) from None


@contextlib.contextmanager
def _held_back(reasons: list[bytes]) -> Iterator[None]:
    try:
        descriptor = os.dup(_STDERR)
    except OSError:  # it is closed
        yield
        return
    with open(descriptor, "wb", 0) as stderr, open(os.memfd_create("stderr"), "r+b") as held:
        try:
            os.dup2(held.fileno(), _STDERR)
            yield
        finally:
            os.dup2(descriptor, _STDERR)
            held.seek(0)
            reasons += _ERROR_LINE.findall(text := held.read())
            with contextlib.suppress(OSError):  # as MIOpen would not mind a broken pipe either
                stderr.write(_ERROR_LINE.sub(b"", text))
