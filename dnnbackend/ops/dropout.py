"""Dropout masks: a pure function of a key and an element's position, on every backend."""

from typing import Any, Self

import numpy

from dnnbackend.arguments import as_int
from dnnbackend.locks import new_lock
from dnnbackend.ops.random_bits import random_words

RANDOM_BITS = 24
_WORD = 2**64


def threshold(rate: float) -> int:
    """An element is kept when its word's top `RANDOM_BITS` are at least this."""
    return round(rate * (1 << RANDOM_BITS))


def gain(rate: float) -> float:
    """What multiplies the elements that are kept."""
    return 1 / (1 - rate) if rate < 1 else 0.0


class DropoutState:
    """The source of an RNN's dropout masks. Each training call gets new ones. It can be pickled.

    Args:
        seed: Any integer.
        calls: The number of training calls so far.
    """

    def __init__(self, seed: int, calls: int = 0) -> None:
        self.seed = seed if type(seed) is int else as_int("seed", seed, None)  # of any size
        self.calls = as_int("calls", calls)
        self._lock = new_lock()

    def clone(self) -> Self:
        """An independent state that gives the same masks from here on."""
        return type(self)(self.seed, self.calls)

    def advance(self) -> int:
        """The key of the next call's masks."""
        with self._lock:
            call, self.calls = self.calls, self.calls + 1
        return int(random_words(self.seed % _WORD, numpy.array([call]))[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.seed, self.calls)

    def __repr__(self) -> str:
        return f"DropoutState({self.seed}, calls={self.calls})"
