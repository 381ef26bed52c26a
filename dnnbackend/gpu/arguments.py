"""Converts our values to the arguments of a vendor's C functions."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.pooling import ResolvedPooling
from dnnbackend.planning.runner import Call


def c_ints(values: Sequence[int]) -> Any:
    """An array of C ints. ctypes would silently truncate a value that does not fit."""
    if any(not -(2**31) <= value < 2**31 for value in values):
        raise UnsupportedError(f"{tuple(values)} does not fit the library's 32-bit integers")
    return (ctypes.c_int * len(values))(*values)


def c_window(pooling: ResolvedPooling) -> tuple[Any, ...]:
    """The number of axes, then the window, padding and stride, in both vendors' order."""
    padding = [before for before, _ in pooling.padding]
    return len(pooling.window), c_ints(pooling.window), c_ints(padding), c_ints(pooling.stride)


def addresses(call: Call, *names: str) -> list[int]:
    """The named operands' addresses, with 0 for an absent operand."""
    operands = vars(call)
    return [0 if operands[name] is None else operands[name].pointer for name in names]


def queried_size(query: Callable[..., None], *arguments: Any) -> int:
    """Calls a function whose last argument is a `size_t*` output, and returns that size."""
    query(*arguments, result := ctypes.c_size_t())
    return result.value
