"""Views without copies, for real tensors and for the placeholders that lowerings plan with."""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Self

from dnnbackend.arguments import as_int, as_ints
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec

Index = int | slice | EllipsisType | None


def broadcast_strides(spec: TensorSpec, shape: Shape) -> Shape:
    """The strides that repeat a tensor to `shape` by NumPy's rule."""
    kept = (0 if size == 1 else step for size, step in zip(spec.shape, spec.strides, strict=True))
    return (*[0] * (len(shape) - spec.rank), *kept)


def stored_part(spec: TensorSpec) -> tuple[slice, ...]:
    """The index that takes one element along each axis of stride 0, and all along the others."""
    return tuple(slice(None if step else 1) for step in spec.strides)


def reshaped_strides(spec: TensorSpec, shape: Shape) -> Shape | None:
    """The strides of a reshaped view, or None if a new axis would span two contiguous runs."""
    runs: list[tuple[int, int]] = []  # the size and stride of each run of contiguous axes
    for size, step in zip(reversed(spec.shape), reversed(spec.strides), strict=True):
        if runs and step == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, step))
    strides, left, step = [], 1, 0
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, step = runs.pop(0)
        if left % size:
            return None
        strides.append(step)
        left, step = left // size, step * size
    return tuple(reversed(strides))


class Viewable:
    """The view methods, for any class that has a `spec` and implements `_view`."""

    __slots__ = ()
    spec: TensorSpec

    def _view(self, shape: Shape, strides: Shape | None, byte_offset: int = 0) -> Self:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        """The sizes of the axes. An image's are `(N, C, *spatial)` in every layout."""
        return self.spec.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.spec.rank

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.spec.size

    @property
    def dtype(self) -> DType:
        """The element type, as a NumPy dtype."""
        return self.spec.dtype

    @property
    def strides(self) -> Shape:
        """The step along each axis, in elements rather than bytes."""
        return self.spec.strides

    @property
    def nbytes(self) -> int:
        """The number of elements times their size. Gaps between elements are not counted."""
        return self.spec.nbytes

    @property
    def layout(self) -> Layout:
        """The layout that the strides are nearest to. A tie is channels-first."""
        return self.spec.layout

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Self:
        """Returns a view by NumPy's basic indexing: integers, slices, None and one ellipsis.

        Raises:
            InvalidArgumentError: There are too many indices, or one is of another kind.
            IndexError: An integer is out of range.
        """
        parts = list(index) if isinstance(index, tuple) else [index]
        ellipses = [at for at, part in enumerate(parts) if part is ...]
        missing = self.spec.rank - sum(part is not None and part is not ... for part in parts)
        if missing < 0 or len(ellipses) > 1:
            raise InvalidArgumentError(f"index {index} does not fit shape {self.shape}")
        at = ellipses[0] if ellipses else len(parts)
        parts[at : at + 1] = [slice(None)] * missing
        axes = zip(self.shape, self.strides, strict=True)
        kept, offset = [], 0
        for part in parts:
            size, step = (1, 0) if part is None else next(axes)
            if part is None or isinstance(part, slice):
                picked = range(size)[part or slice(None)]
                kept.append((len(picked), picked.step * step))
                offset += picked.start * step if picked else 0
            else:
                offset += range(size)[as_int("an index", part, None)] * step
        shape, strides = tuple(size for size, _ in kept), tuple(step for _, step in kept)
        return self._view(shape, strides, offset * self.dtype.itemsize)

    def permute(self, axes: Sequence[int]) -> Self:
        """Returns a view with the axes reordered.

        Args:
            axes: Axis `i` of the view is axis `axes[i]` of this tensor. A negative one counts
                from the end.

        Raises:
            InvalidArgumentError: `axes` is not a permutation of the tensor's axes.
        """
        axes = as_ints("axes", axes, None)
        if sorted(axis + self.ndim if axis < 0 else axis for axis in axes) != [*range(self.ndim)]:
            raise InvalidArgumentError(f"axes {axes} must permute the axes of shape {self.shape}")
        return self._view(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))

    def reshape(self, shape: Sequence[int]) -> Self:
        """Returns a view of the same elements, taken in row-major order. It never copies.

        Args:
            shape: The new sizes. One may be -1, and is then inferred.

        Raises:
            InvalidArgumentError: The number of elements differs, or the strides allow no such
                view. `support.transform` makes a packed copy that does.
        """
        shape = as_ints("shape", shape, -1)
        known = math.prod(size for size in shape if size != -1)
        if shape.count(-1) == 1 and known:
            rest = self.spec.size // known
            shape = tuple(rest if size == -1 else size for size in shape)
        if -1 in shape or math.prod(shape) != self.spec.size:
            raise InvalidArgumentError(f"shape {shape} cannot hold a tensor of {self.shape}")
        if not self.spec.size:
            return self._view(shape, None)
        strides = reshaped_strides(self.spec, shape)
        if strides is None:
            raise InvalidArgumentError(
                f"shape {shape} is not a view of {self.spec}; "
                "copy it first with support.transform(x, layout='channels_first')"
            )
        return self._view(shape, strides)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Self:
        """Returns any view of the memory that this tensor spans.

        Args:
            shape: The view's sizes.
            strides: Its steps, in elements.
            offset: How many elements its first lies after this tensor's first.

        Raises:
            InvalidArgumentError: The view would reach beyond this tensor's first or last address.
        """
        spec = TensorSpec(shape, self.dtype, strides)
        start = as_int("offset", offset, None) * self.dtype.itemsize if spec.size else 0
        (low, high), (own_low, own_high) = spec.extent, self.spec.extent
        if spec.size and not own_low <= start + low <= start + high <= own_high:
            raise InvalidArgumentError(f"{spec} at offset {offset} reaches outside {self.spec}")
        return self._view(spec.shape, spec.strides, start)

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        """Returns a view that repeats the tensor to `shape` by NumPy's broadcasting rule.

        Raises:
            InvalidArgumentError: The tensor's shape does not broadcast to `shape`.
        """
        shape = as_ints("shape", shape)
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        if len(shape) < self.spec.rank or any(old not in (1, new) for old, new in pairs):
            raise InvalidArgumentError(f"shape {self.shape} does not broadcast to {shape}")
        return self._view(shape, broadcast_strides(self.spec, shape))
