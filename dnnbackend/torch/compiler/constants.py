"""What the executables for one module's weights have in common, whichever graph they are of."""

import itertools
import weakref
from collections.abc import Hashable, Iterable

import attrs
import torch
from torch.utils.weak import WeakIdKeyDictionary

import dnnbackend as dnn


@attrs.define(eq=False)
class Constant:
    """A weight, or a tensor that was computed once. Executables keep it alive."""

    tensor: torch.Tensor
    wrapped: dnn.Tensor | None = None  # programs share what they derive from the same one


class Constants:
    def __init__(self) -> None:
        self.by_derivation = weakref.WeakValueDictionary[Hashable, Constant]()
        self.last_frozen_program: dnn.Program | None = None


_known = weakref.WeakValueDictionary[Hashable, Constants]()
_serials = WeakIdKeyDictionary()
_unused_serials = itertools.count()


def serial_of(weight: torch.Tensor) -> int:
    """Unlike its `id`, no later tensor gets the same one."""
    serial: int = _serials.setdefault(weight, next(_unused_serials))  # type: ignore[no-untyped-call]
    return serial


def constants_of(support: dnn.DnnSupport, frozen: Iterable[torch.Tensor]) -> Constants:
    return _known.setdefault((support, frozenset(map(serial_of, frozen))), Constants())


def thaw() -> None:
    """Makes the next executables freeze the weights anew."""
    _known.clear()
