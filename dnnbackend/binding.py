"""For a backend that binds a C library through ctypes: calling it, and freeing its objects."""

import collections
import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dnnbackend.arguments import as_function, as_instance
from dnnbackend.errors import LibraryError, UnsupportedError
from dnnbackend.locks import delaying_forks
from dnnbackend.runtime import captures

__all__ = ["Library", "Owned", "as_pointer", "delaying_forks"]


class Library:
    """A C library whose functions, reached as attributes, are bound on first use.

    `signatures` holds each function's argument types. Every function returns a status, 0 for
    success. For any other status, the exception `error(function, status)` is raised.
    """

    def __init__(
        self,
        dll: ctypes.CDLL,
        signatures: Mapping[str, Sequence[Any]],
        error: Callable[[str, int], Exception],
    ) -> None:
        self.dll = dll
        self._signatures = as_instance("signatures", signatures, Mapping)  # type: ignore[type-abstract]
        self.error = as_function("error", error)

    def has(self, name: str) -> bool:
        return hasattr(self.dll, name)

    def bare(self, name: str) -> Callable[..., int]:
        """The raw function, for hot paths. Pass pointers by `as_pointer`, and check the status."""
        return self.dll[name]

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_") or name not in self._signatures:
            raise AttributeError(f"{name} is not among the library's signatures")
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

    `create` writes the new object to the pointer that it is given. `needs` are objects to keep
    alive until after `destroy`.
    """

    __slots__ = ("__weakref__", "_as_parameter_", "address", "argument")

    def __init__(
        self,
        kind: str,
        create: Callable[[Any], None],
        destroy: Callable[[int], None],
        *needs: object,
    ) -> None:
        as_function("destroy", destroy)  # an error in the finalizer could not be raised
        self._as_parameter_ = ctypes.c_void_p()
        create(ctypes.byref(self._as_parameter_))
        self.address = self._as_parameter_.value or 0
        self.argument = as_pointer(self.address)
        live_objects[kind] += 1
        # Do not destroy it at exit: the runtime may be unloaded, and exiting frees everything.
        arguments = kind, destroy, self.address, *needs
        weakref.finalize(
            self, captures.defer_until_capture_ends, _destroy, *arguments
        ).atexit = False
