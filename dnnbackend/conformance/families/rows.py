"""Cases for the families that reduce rows of a tensor: softmax, the loss, norms and reductions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy

from dnnbackend.conformance.case import ANY_DATA, Data
from dnnbackend.conformance.scope import THIN
from dnnbackend.runtime.dtypes import Array, DType
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.views import stored_part

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder

EVERY_DATA = (*ANY_DATA, Data.LARGE_MEAN, Data.WIDE)
# Kernels give a row to part of a warp, a warp, a block or several, and may load it in vectors.
_ROW_LENGTHS = 32, 64, 100, 197, 768, 1000, 2050, 4104


def draw_shape(d: CaseBuilder) -> Shape:
    """A shape with 1 to 5 axes. Only the first of several may be empty."""
    shape = d.image(0, 1, 2, 0, 1, 3)
    return shape[1:2] if d.sometimes(10) else shape


def stretched(d: CaseBuilder, shape: Shape, axis: int) -> Shape:
    """The same shape; or, now and then, a small one with a network's length along `axis`."""
    if THIN in d.scope.without or max(shape) > 16 or not d.sometimes(3):
        return shape
    sizes = [min(size, 3 if at < 3 else 1) for at, size in enumerate(shape)]
    sizes[axis] = d.pick(*_ROW_LENGTHS)
    return tuple(sizes)


def row_major(d: CaseBuilder, shape: Shape, dtype: DType | None = None) -> TensorSpec:
    """An input that has no layout. Unlike a parameter, it may be broadcast."""
    return d.tensor(shape, dtype) if d.style == "strided" else d.parameter(shape, dtype)


def places(values: Array, axis: int) -> Array:
    """Each element's index within its row, in a shape that broadcasts."""
    return numpy.arange(values.shape[axis]).reshape(-1, *[1] * (values.ndim - axis - 1))


def some_rows(rng: numpy.random.Generator, values: Array, axis: int, share: float) -> Array:
    """A mask that picks whole rows at random."""
    return rng.random((*values.shape[:axis], 1, *values.shape[axis + 1 :])) < share


def overwrite(array: Array, spec: TensorSpec, values: Array) -> None:
    """Sets an operand's contents. Along an axis of stride 0 it has only one element."""
    array[...] = values[stored_part(spec)]
