"""Compiles a kernel with hipRTC or NVRTC, whose functions differ only in their prefix."""

import functools
import os
from collections.abc import Callable
from typing import Any

import attrs

from dnnbackend.errors import LibraryError
from dnnbackend.gpu.loading import loaded_path


def checked_call(binding: Any, name: str, *arguments: Any) -> Any:
    """Calls a binding's function, which returns `(status, *results)`, and checks the status."""
    status, *results = getattr(binding, name)(*arguments)
    if int(status):
        raise LibraryError(name, int(status), status.name)
    return results[0] if results else None


@functools.cache
def _path_and_size(library: str) -> tuple[str, int] | None:
    try:
        return (path := loaded_path(library)), os.path.getsize(path)
    except OSError:
        return None


@attrs.frozen(kw_only=True)
class Compiler:
    """hipRTC or NVRTC, with the options for one architecture."""

    binding: Any
    prefix: str
    file_name: str
    options: tuple[str, ...]
    product: str  # as in `Get<product>`
    libraries: tuple[str, ...]  # how the names of the compiler's files start
    variables: tuple[str, ...] = ()  # environment variables through which it takes more options
    reference_to: Callable[[Any], Any] = lambda program: program  # for `DestroyProgram`

    def identity(self) -> tuple[object, ...]:
        """All that decides the code, apart from the source."""
        _, *version = getattr(self.binding, f"{self.prefix}Version")()
        files = [_path_and_size(name) for name in self.libraries]  # the version omits the patch
        appended = [os.environ.get(name) for name in self.variables]
        return self.prefix, version, files, self.options, appended

    def compile(self, source: str) -> bytes:
        """Returns machine code, or raises `LibraryError` with the compiler's log."""
        return self.outputs(source, self.product)[0]

    def outputs(self, source: str, *parts: str) -> list[bytes]:
        """Compiles, and reads each part by the function `Get<part>`."""

        def call(name: str, *arguments: Any) -> Any:
            return checked_call(self.binding, self.prefix + name, *arguments)

        def read(part: str) -> bytes:
            size = call(f"Get{part}Size", program)
            buffer = bytearray(size + 1)  # a log's size may exclude its terminating NUL
            call(f"Get{part}", program, buffer)
            return bytes(buffer[:size])

        options = [option.encode() for option in self.options]
        program = call("CreateProgram", source.encode(), self.file_name.encode(), 0, [], [])
        try:
            call("CompileProgram", program, len(options), options)
            return [read(part) for part in parts]
        except LibraryError as error:
            log = read("ProgramLog").partition(b"\0")[0].decode(errors="replace")
            raise LibraryError(error.function, error.status, f"{error.detail}: {log}") from None
        finally:
            call("DestroyProgram", self.reference_to(program))
