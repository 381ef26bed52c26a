"""Every error that the library raises."""

import contextlib
from collections.abc import Iterator
from typing import Any


class DnnError(Exception):
    """The base of all dnnbackend errors."""


class InvalidArgumentError(DnnError, ValueError):
    """The call is wrong on every backend.

    It is raised before any device work, and its message names the argument.
    """


class UnsupportedError(DnnError):
    """The call is valid, but this backend has no way to run it.

    When planning raises it, the message lists each candidate and why it was rejected.
    """


class CaptureError(DnnError):
    """The call is not allowed during a graph capture, because a replay could not reproduce it.

    The stream stays usable. Replaying a graph whose capture failed or has not ended raises it too.
    """


class BackendUnavailableError(DnnError):
    """A backend's library or device is missing. The message says what was tried."""


class ConfigError(DnnError, ValueError):
    """A setting is unknown or has a bad value."""


class OutOfMemoryError(DnnError, MemoryError):
    """An allocation failed.

    Args:
        nbytes: The size that was asked for. It is kept as an attribute.
        where: The device's name, for the message.
    """

    def __init__(self, nbytes: int, where: str = "the device") -> None:
        super().__init__(f"out of memory: could not allocate {nbytes:,} bytes on {where}")
        self.nbytes = nbytes
        self.where = where

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.nbytes, self.where)


class LibraryError(DnnError):
    """A function of a vendor's C library returned an error.

    Attributes:
        function: The C function's name.
        status: The status code that it returned.
        detail: The library's description of the error, or "".
        problem: The `Problem` that it was working on, or None.
    """

    def __init__(self, function: str, status: int, detail: str = "") -> None:
        super().__init__(function, status, detail)
        self.function = function
        self.status = status
        self.detail = detail
        self.problem: object = None

    def __str__(self) -> str:
        text = f"{self.function} failed with status {self.status}"
        if self.detail:
            text += f" ({self.detail})"
        return text if self.problem is None else f"{text} in {self.problem}"


@contextlib.contextmanager
def from_extra(extra: str, *modules: str) -> Iterator[None]:
    """Wraps imports. If one of `modules` is missing, adds a note on how to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name in modules:
            error.add_note(f'Install it with `pip install ".[{extra}]"` in a clone of dnnbackend.')
        raise
