"""What the executables for one module's weights have in common."""

import weakref
from collections.abc import Hashable

import attrs
import torch

import dnnbackend as dnn


@attrs.define(eq=False)
class Constant:
    """A weight, or a tensor that was computed once. Executables keep it alive."""

    tensor: torch.Tensor
    wrapped: dnn.Tensor | None = None  # programs share what they derive from the same one


class Constants:
    def __init__(self, is_frozen: bool) -> None:
        self.is_frozen = is_frozen
        self.last_program: dnn.Program | None = None  # to share with, if frozen
        self.by_derivation = weakref.WeakValueDictionary[Hashable, Constant]()
