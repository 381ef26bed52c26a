"""Every error that the library raises."""

import contextlib
from collections.abc import Iterator
from typing import Any


class DnnError(Exception):
    """The base of all dnnbackend errors."""


class InvalidArgumentError(DnnError, ValueError):
    """The call is wrong on every backend. Raised before any device work."""


class UnsupportedError(DnnError):
    """The call is valid, but this backend has no way to run it."""


class CaptureError(DnnError):
    """A graph is being captured, and could not replay this truly. The stream stays usable."""


class BackendUnavailableError(DnnError):
    """A backend's library or device is missing. The message says what was tried."""


class ConfigError(DnnError, ValueError):
    """A setting is unknown or has a bad value."""


class OutOfMemoryError(DnnError, MemoryError):
    """An allocation of `nbytes` failed."""

    def __init__(self, nbytes: int, where: str = "the device") -> None:
        super().__init__(f"out of memory: could not allocate {nbytes:,} bytes on {where}")
        self.nbytes = nbytes
        self.where = where

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.nbytes, self.where)


class LibraryError(DnnError):
    """A vendor library's C `function` returned `status`, while working on `problem` if any."""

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
    """Around imports that need these modules: says how to install one that is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name in modules:
            error.add_note(f'Install it with `pip install ".[{extra}]"` in a clone of dnnbackend.')
        raise
