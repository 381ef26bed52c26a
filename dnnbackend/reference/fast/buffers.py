"""Arrays that lie in a call's scratch."""

import math

import numpy

from dnnbackend.runtime.dtypes import Array, DType, store
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.spec import Shape


class Buffers:
    """Named room in one block of memory, each for up to some number of elements."""

    def __init__(self, dtype: DType, **sizes: int) -> None:
        regions = Regions()
        self.dtype = dtype
        self._offsets = {name: regions.add(n * dtype.itemsize).offset for name, n in sizes.items()}
        self.nbytes = regions.nbytes

    def get(self, memory: Array, name: str, shape: Shape, innermost: int = -1) -> Array:
        """A packed array, whose `innermost` axis has been moved last in memory."""
        axis, last = innermost % len(shape), len(shape) - 1
        stored = (*shape[:axis], *shape[axis + 1 :], shape[axis])
        array: Array = numpy.ndarray(stored, self.dtype, memory, self._offsets[name])
        return array.transpose(*range(axis), last, *range(axis, last))


def copy(destination: Array, source: Array) -> None:
    """Like `store`, but quicker where the rows are short: each moves as one wide element."""
    size = source.itemsize
    if source.dtype == destination.dtype and source.strides[-1] == size == destination.strides[-1]:
        if (row_bytes := source.shape[-1] * size) < 1024:
            destination, source = destination.view(f"V{row_bytes}"), source.view(f"V{row_bytes}")
        destination[...] = source
    else:
        store(destination, source)


def as_matrices(array: Array, dtype: DType, groups: int, row_axes: int) -> Array | None:
    """A view as one matrix for each group, if BLAS can take that as it lies."""
    if array.dtype != dtype:
        return None
    try:
        view = array.reshape((groups, -1, math.prod(array.shape[row_axes:])), copy=False)
    except ValueError:
        return None
    (rows, columns), (down, across), size = view.shape[1:], view.strides[1:], dtype.itemsize
    by_rows = (columns == 1 or across == size) and (rows == 1 or down >= columns * size)
    by_columns = (rows == 1 or down == size) and (columns == 1 or across >= rows * size)
    return view if by_rows or by_columns else None
