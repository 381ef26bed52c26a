"""Vendor C libraries through ctypes: calling them, and freeing their objects."""

import collections
import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dnnbackend.errors import LibraryError, UnsupportedError
from dnnbackend.runtime import captures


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
        self.error = error

    def has(self, name: str) -> bool:
        return hasattr(self.dll, name)

    def bare(self, name: str) -> Callable[..., int]:
        """A function that gives its status, and converts nothing: pointers come by `as_pointer`."""
        return self.dll[name]

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_") or name not in self._signatures:
            raise AttributeError(name)
        if not self.has(name):
            raise UnsupportedError(f"{self.dll._name} has no {name}")
        function, error = self.dll[name], self.error
        function.argtypes, function.restype = self._signatures[name], ctypes.c_int

        def call(*arguments: Any) -> None:
            if status := function(*arguments):
                raise error(name, status)

        setattr(self, name, call)
        return call


as_pointer: Callable[[int], Any] = ctypes.c_void_p.from_param


@contextlib.contextmanager
def refusals(is_refusal: Callable[[LibraryError], bool]) -> Iterator[None]:
    """Turns the errors by which a library declines some work into `UnsupportedError`."""
    try:
        yield
    except LibraryError as error:
        if not is_refusal(error):
            raise
        raise UnsupportedError(str(error)) from error


live_objects: collections.Counter[str] = collections.Counter()


def _destroy(kind: str, destroy: Callable[[int], None], address: int, *needs: object) -> None:
    live_objects[kind] -= 1
    destroy(address)


class Owned:
    """A library's handle or descriptor, destroyed with its last reference. ctypes accepts it.

    `create` fills in the pointer that it is given. `needs` are kept alive until after `destroy`.
    """

    __slots__ = ("__weakref__", "_as_parameter_", "address", "argument")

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
        self.argument = as_pointer(self.address)
        live_objects[kind] += 1
        # At exit the runtime may be gone already, and the process's end frees everything.
        arguments = kind, destroy, self.address, *needs
        weakref.finalize(self, captures.afterwards, _destroy, *arguments).atexit = False
