"""Compiles a kernel with hipRTC or NVRTC, whose functions differ only in their prefix."""

from collections.abc import Callable, Sequence
from typing import Any

from dnnbackend.errors import LibraryError


def checked_call(binding: Any, name: str, *arguments: Any) -> Any:
    """Calls a binding's function, which returns `(status, *results)`, and checks the status."""
    status, *results = getattr(binding, name)(*arguments)
    if int(status):
        raise LibraryError(name, int(status), status.name)
    return results[0] if results else None


def compile_source(
    binding: Any,
    prefix: str,
    source: str,
    file_name: str,
    options: Sequence[str],
    product: str,
    reference_to: Callable[[Any], Any] = lambda program: program,
) -> bytearray:
    """Compiles `source`, and returns the output of `Get<product>`, such as `GetCUBIN`.

    `reference_to` converts the program to the argument that `DestroyProgram` takes.
    """

    def call(name: str, *arguments: Any) -> Any:
        return checked_call(binding, prefix + name, *arguments)

    def read(part: str) -> bytearray:
        size = call(f"Get{part}Size", program)
        buffer = bytearray(size + 1)  # a log's size may exclude its terminating NUL
        call(f"Get{part}", program, buffer)
        return buffer[:size]

    program = call("CreateProgram", source.encode(), file_name.encode(), 0, [], [])
    try:
        call("CompileProgram", program, len(options), [option.encode() for option in options])
        return read(product)
    except LibraryError as error:
        log = read("ProgramLog").partition(b"\0")[0].decode(errors="replace")
        raise LibraryError(error.function, error.status, f"{error.detail}: {log}") from None
    finally:
        call("DestroyProgram", reference_to(program))
