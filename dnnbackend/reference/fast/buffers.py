"""NumPy arrays backed by a call's scratch memory."""

import math

import numpy

from dnnbackend.runtime.dtypes import Array, DType, store
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.spec import Shape


class Buffers:
    """Lays out named buffers in one block of memory. `sizes` are their capacities in elements."""

    def __init__(self, dtype: DType, **sizes: int) -> None:
        regions = Regions()
        self.dtype = dtype
        self._offsets = {name: regions.add(n * dtype.itemsize).offset for name, n in sizes.items()}
        self.nbytes = regions.nbytes

    def get(self, memory: Array, name: str, shape: Shape, innermost: int = -1) -> Array:
        """The named buffer as a packed array, with axis `innermost` contiguous in memory."""
        axis, last = innermost % len(shape), len(shape) - 1
        stored = (*shape[:axis], *shape[axis + 1 :], shape[axis])
        array: Array = numpy.ndarray(stored, self.dtype, memory, self._offsets[name])
        return array.transpose(*range(axis), last, *range(axis, last))


def copy(destination: Array, source: Array) -> None:
    """Like `store`, but faster for short rows, each of which is copied as one wide element."""
    size = source.itemsize
    if source.dtype == destination.dtype and source.strides[-1] == size == destination.strides[-1]:
        if (row_bytes := source.shape[-1] * size) < 1024:
            destination, source = destination.view(f"V{row_bytes}"), source.view(f"V{row_bytes}")
        destination[...] = source
    else:
        store(destination, source)


def as_matrices(array: Array, dtype: DType, groups: int, row_axes: int) -> Array | None:
    """A view of `array` as one matrix per group, or None if BLAS would need a copy."""
    if array.dtype != dtype:
        return None
    try:
        view = array.reshape((groups, -1, math.prod(array.shape[row_axes:])), copy=False)
    except ValueError:
        return None
    _, rows, columns = view.shape
    _, down, across = view.strides
    size = dtype.itemsize
    by_rows = (columns == 1 or across == size) and (rows == 1 or down >= columns * size)
    by_columns = (rows == 1 or down == size) and (columns == 1 or across >= rows * size)
    return view if by_rows or by_columns else None
