"""Vendor C libraries through ctypes: finding them, calling them, and freeing their objects."""

import collections
import ctypes
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from dnnbackend.errors import BackendUnavailableError, UnsupportedError
from dnnbackend.runtime import captures

_Loaded = TypeVar("_Loaded")


def loaded_path(file_name: str) -> str:
    """The path of a library that is already in this process, such as a framework's copy."""
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        path = line.split(maxsplit=5)[-1]
        if os.path.basename(path).startswith(file_name):
            return path
    raise OSError("not loaded")


def load_first(
    what: str,
    override: str,
    places: Iterable[tuple[str, Callable[[], str]]],
    load: Callable[[str], _Loaded],
    advice: str,
) -> _Loaded:
    """Loads from the first place that works, or only from the path in the variable `override`."""
    if path := os.environ.get(override):
        places = [(override, lambda: path)]
    failures = []
    for place, find in places:
        try:
            return load(find())
        except Exception as error:  # vendors' finders fail in undocumented ways
            failures.append(f"\n  {place}: {error}")
    raise BackendUnavailableError(f"cannot load {what}. Tried:{''.join(failures)}\n{advice}")


class Library:
    """A C library whose functions, reached as attributes, are bound on first use.

    `signatures` holds each function's argument types. All return a status, 0 for success, and
    `error(function, status)` makes the exception for any other.
    """

    def __init__(
        self,
        dll: ctypes.CDLL,
        signatures: Mapping[str, Sequence[Any]],
        error: Callable[[str, int], Exception],
    ) -> None:
        self.dll = dll
        self._signatures = signatures
        self._error = error

    def has(self, name: str) -> bool:
        return hasattr(self.dll, name)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_") or name not in self._signatures:
            raise AttributeError(name)
        if not self.has(name):
            raise UnsupportedError(f"{self.dll._name} has no {name}")
        function, error = self.dll[name], self._error
        function.argtypes, function.restype = self._signatures[name], ctypes.c_int

        def call(*arguments: Any) -> None:
            if status := function(*arguments):
                raise error(name, status)

        setattr(self, name, call)
        return call


live_objects: collections.Counter[str] = collections.Counter()


def _destroy(kind: str, destroy: Callable[[int], None], address: int, *needs: object) -> None:
    live_objects[kind] -= 1
    destroy(address)


class Owned:
    """A library's handle or descriptor, destroyed with its last reference. ctypes accepts it.

    `create` fills in the pointer that it is given. `needs` are kept alive until after `destroy`.
    """

    __slots__ = ("__weakref__", "_as_parameter_", "address")

    def __init__(
        self,
        kind: str,
        create: Callable[[Any], None],
        destroy: Callable[[int], None],
        *needs: object,
    ) -> None:
        self._as_parameter_ = ctypes.c_void_p()
        create(ctypes.byref(self._as_parameter_))
        self.address = self._as_parameter_.value or 0
        live_objects[kind] += 1
        # At exit the runtime may be gone already, and the process's end frees everything.
        arguments = kind, destroy, self.address, *needs
        weakref.finalize(self, captures.afterwards, _destroy, *arguments).atexit = False


def c_ints(values: Sequence[int]) -> Any:
    """An array of C ints. ctypes would silently truncate a value that does not fit."""
    if any(not -(2**31) <= value < 2**31 for value in values):
        raise UnsupportedError(f"{tuple(values)} does not fit the library's 32-bit integers")
    return (ctypes.c_int * len(values))(*values)
