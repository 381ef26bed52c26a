"""Sliding windows, for any number of spatial axes."""

import math
from collections.abc import Iterator

import numpy

from dnnbackend.errors import OutOfMemoryError
from dnnbackend.ops.window import Pads, interior, padded_sizes
from dnnbackend.runtime.dtypes import Array, DType
from dnnbackend.runtime.spec import Shape

_FAR_BEYOND_MEMORY = 1 << 42

Index = tuple[slice, ...]


def padded_shape(shape: Shape, pads: Pads, dtype: DType) -> Shape:
    """The shape of a padded copy, checked first: NumPy raises `ValueError` for a huge one."""
    padded = (*shape[:2], *padded_sizes(shape[2:], pads))
    if (nbytes := math.prod(padded) * dtype.itemsize) > _FAR_BEYOND_MEMORY:
        raise OutOfMemoryError(nbytes, "the host, for a padded copy")
    return padded


def pad(x: Array, pads: Pads, value: float = 0) -> Array:
    if not any(map(any, pads)):
        return x
    padded = numpy.full_like(x, value, shape=padded_shape(x.shape, pads, x.dtype))
    padded[interior(x.shape[2:], pads)] = x
    return padded


def taps(
    window: Shape, counts: Shape, stride: Shape, dilation: Shape | None = None
) -> Iterator[tuple[Shape, Index]]:
    """Each position in a window, with the index of the padded inputs that it reads.

    That index picks one element for each of the `counts` windows.
    """
    for tap in numpy.ndindex(*window):
        starts = numpy.multiply(tap, dilation or 1).tolist()
        axes = zip(starts, counts, stride, strict=True)
        picks = (slice(start, start + (count - 1) * step + 1, step) for start, count, step in axes)
        yield tap, (slice(None), slice(None), *picks)
