"""A tensor's description without its address: shape, type and strides."""

import functools
import math
import weakref
from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import attrs

from dnnbackend.arguments import as_choice, as_flag, as_ints
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.locks import cached_property, new_lock
from dnnbackend.runtime.dtypes import DType, as_dtype

Shape = tuple[int, ...]
MAX_RANK = 8
MAX_ELEMENTS = 2**60  # so that the size in bytes fits in 63 bits for every type
_RECENT_SPECS = 256


class Layout(StrEnum):
    """The order of a tensor's axes in memory: NCHW or NHWC, at any rank.

    Shapes are written `(N, C, *spatial)` in both layouts. Only the strides differ.
    """

    CHANNELS_FIRST = "channels_first"
    CHANNELS_LAST = "channels_last"


def packed_strides(shape: Sequence[int], layout: Layout = Layout.CHANNELS_FIRST) -> Shape:
    """The strides, in elements, of a tensor without gaps."""
    return _packed_strides(tuple(shape), layout)


@functools.lru_cache(_RECENT_SPECS)
def _packed_strides(shape: Shape, layout: Layout) -> Shape:
    order = list(range(len(shape)))
    if layout == Layout.CHANNELS_LAST and len(shape) > 2:
        order.append(order.pop(1))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def _is_packed(shape: Shape, strides: Shape, layout: Layout) -> bool:
    packed = packed_strides(shape, layout)
    return (
        strides == packed
        or 0 in shape
        or all(size == 1 or a == b for size, a, b in zip(shape, strides, packed, strict=True))
    )


_interned: weakref.WeakValueDictionary[Any, "TensorSpec"] = weakref.WeakValueDictionary()
_interning = new_lock()


@attrs.frozen(init=False, eq=False, repr=False, slots=False)
class TensorSpec:
    """A tensor's shape, type and strides, without an address. It is immutable and hashable.

    Specs are interned: equal specs are the same object, so the plan cache compares by identity.

    Args:
        shape: The sizes of up to 8 axes.
        dtype: float16, bfloat16, float32, float64, int8, int16, int32, int64, uint8 or bool, as a
            name or anything else that `numpy.dtype` accepts.
        strides: In elements; they may be zero or negative. None means packed channels-first.
        aligned: Whether the first element's address is a multiple of the device's `alignment`.

    Raises:
        InvalidArgumentError: An argument is invalid, or `strides` and `shape` differ in length.
    """

    shape: Shape
    dtype: DType
    strides: Shape
    aligned: bool

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: Any,
        strides: Sequence[int] | None = None,
        aligned: bool = True,
    ) -> "TensorSpec":
        shape = as_ints("shape", shape)
        strides = None if strides is None else as_ints("strides", strides, None)
        return cls._of(shape, as_dtype("dtype", dtype), strides, as_flag("aligned", aligned))

    @classmethod
    @functools.lru_cache(_RECENT_SPECS)  # views and lowerings ask for the same ones again and again
    def _of(cls, shape: Shape, dtype: DType, strides: Shape | None, aligned: bool) -> "TensorSpec":
        if len(shape) > MAX_RANK:
            raise InvalidArgumentError(f"shape {shape} has more than {MAX_RANK} axes")
        strides = packed_strides(shape) if strides is None else strides
        if len(strides) != len(shape):
            raise InvalidArgumentError(f"strides {strides} do not match shape {shape}")
        # The stride of an axis of size 1 is irrelevant. Normalise it, so that equal specs match.
        layout = next((each for each in Layout if _is_packed(shape, strides, each)), None)
        if layout is None:
            strides = tuple(0 if n == 1 else step for n, step in zip(shape, strides, strict=True))
        else:
            strides = packed_strides(shape, layout)
        fields = shape, dtype, strides, aligned
        with _interning:
            if (spec := _interned.get(fields)) is None:
                spec = object.__new__(cls)
                spec.__attrs_init__(*fields)
                _interned[fields] = spec
        return spec

    @classmethod
    def packed(cls, shape: Sequence[int], dtype: Any, layout: Layout | str) -> "TensorSpec":
        """The spec of a tensor without gaps, in the layout "channels_first" or "channels_last"."""
        shape = as_ints("shape", shape)
        return cls(shape, dtype, packed_strides(shape, as_choice("layout", layout, Layout)))

    def like(self, shape: Sequence[int] | None = None, dtype: Any = None) -> "TensorSpec":
        """A packed spec in this one's layout, and by default with its shape and type."""
        return self.packed(
            self.shape if shape is None else shape,
            self.dtype if dtype is None else dtype,
            self.layout,
        )

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        """`size` times the size of an element. Gaps between elements are not counted."""
        return self.size * self.dtype.itemsize

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The start and end of the memory used, as byte offsets from the first element."""
        if not self.size:
            return 0, 0
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
        return low * self.dtype.itemsize, (high + 1) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The range that a kernel's indices must cover: the larger of `size` and the extent."""
        return max(self.size, (self.extent[1] - self.extent[0]) // self.dtype.itemsize)

    @cached_property
    def layout(self) -> Layout:
        """The layout that the strides are nearest to. A tie is channels-first."""
        moving = [abs(s) for n, s in zip(self.shape[2:], self.strides[2:], strict=True) if n > 1]
        if moving and self.shape[1] > 1 and 0 < abs(self.strides[1]) < min(moving):
            return Layout.CHANNELS_LAST
        return Layout.CHANNELS_FIRST

    def is_packed(self, layout: Layout = Layout.CHANNELS_FIRST) -> bool:
        """Whether the tensor has no gaps in `layout`. One channel or one position suits both."""
        return _is_packed(self.shape, self.strides, layout)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the tensor is aligned and packed, in either layout."""
        return self.aligned and self.is_packed(self.layout)

    def check_countable(self) -> None:
        """Refuses huge specs that no allocation would: empty tensors, views and borrowed memory."""
        if not self._is_countable:
            raise InvalidArgumentError(
                f"shape {self.shape} with strides {self.strides} is too large: a tensor spans "
                "fewer than 2**60 elements, with an empty axis counted as 1"
            )

    @cached_property
    def _is_countable(self) -> bool:
        return max(math.prod(size or 1 for size in self.shape), self.span) < MAX_ELEMENTS

    def overlaps_itself(self) -> bool:
        """Whether elements may share an address. False if each stride clears the smaller axes."""
        reach = 0
        for step, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and step <= reach:
                return self.size > 0
            reach += (size - 1) * step
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorSpec, (self.shape, self.dtype, self.strides, self.aligned)

    def __repr__(self) -> str:
        strides = "" if self.is_packed() else f", strides={self.strides}"
        aligned = "" if self.aligned else ", aligned=False"
        return f"TensorSpec({self.shape}, '{self.dtype}'{strides}{aligned})"
