"""Lays several buffers out in one block of scratch."""

from typing import NamedTuple

from dnnbackend.runtime.allocator import ALIGNMENT
from dnnbackend.runtime.dtypes import uint8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor


def aligned_size(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Region(NamedTuple):
    offset: int
    spec: TensorSpec

    def within(self, block: Tensor) -> Tensor:
        return Tensor(block.memory, self.spec, block.pointer + self.offset)


class Regions:
    """Assigns offsets to buffers. `nbytes` is the size of a block that holds all added so far."""

    def __init__(self) -> None:
        self.nbytes = 0

    def add(self, content: TensorSpec | int) -> Region:
        """Reserves an aligned region for a packed tensor, or for a number of bytes."""
        spec = TensorSpec((content,), uint8) if isinstance(content, int) else content
        region = Region(self.nbytes, spec)
        self.nbytes += aligned_size(spec.nbytes)
        return region
