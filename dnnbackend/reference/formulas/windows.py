"""Sliding windows, for any number of spatial axes."""

from collections.abc import Iterator

import numpy

from dnnbackend.ops.window import Pads
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import Shape

Index = tuple[slice, ...]


def pad(x: Array, pads: Pads, value: float = 0) -> Array:
    if not any(map(any, pads)):
        return x
    return numpy.pad(x, [(0, 0), (0, 0), *pads], constant_values=value)


def taps(
    window: Shape, counts: Shape, stride: Shape, dilation: Shape | None = None
) -> Iterator[tuple[Shape, Index]]:
    """Each position in a window, with the index of what it meets in the padded input.

    That index picks one element for each of the `counts` windows.
    """
    for tap in numpy.ndindex(*window):
        starts = numpy.multiply(tap, dilation or 1).tolist()
        axes = zip(starts, counts, stride, strict=True)
        picks = (slice(start, start + (count - 1) * step + 1, step) for start, count, step in axes)
        yield tap, (slice(None), slice(None), *picks)
