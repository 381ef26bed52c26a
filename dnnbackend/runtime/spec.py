"""What a tensor is apart from its address: shape, type and strides."""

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
MAX_ELEMENTS = 2**60  # so that the bytes of any type can be counted in 63 bits
_RECENT_SPECS = 256


class Layout(StrEnum):
    """An order in memory for shapes that always read `(N, C, *spatial)`."""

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
    """A tensor's shape, type and strides (in elements; None is packed channels-first).

    `aligned` says that the first element lies on a multiple of the device's `alignment`.
    Equal specs are one object, so that the plan cache, which every call asks, compares addresses.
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
        # The stride of an axis of size 1 means nothing; fixing it makes equal tensors equal.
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
        shape = as_ints("shape", shape)
        return cls(shape, dtype, packed_strides(shape, as_choice("layout", layout, Layout)))

    def like(self, shape: Sequence[int] | None = None, dtype: Any = None) -> "TensorSpec":
        """A packed tensor in this one's layout."""
        return self.packed(
            self.shape if shape is None else shape,
            self.dtype if dtype is None else dtype,
            self.layout,
        )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The byte offsets, from the first element, of the start and end of the memory used."""
        if not self.size:
            return 0, 0
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
        return low * self.dtype.itemsize, (high + 1) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """How many elements an index into this tensor must be able to count."""
        return max(self.size, (self.extent[1] - self.extent[0]) // self.dtype.itemsize)

    @cached_property
    def layout(self) -> Layout:
        """The layout that the strides are nearest to. A tie is channels-first."""
        moving = [abs(s) for n, s in zip(self.shape[2:], self.strides[2:], strict=True) if n > 1]
        if moving and self.shape[1] > 1 and 0 < abs(self.strides[1]) < min(moving):
            return Layout.CHANNELS_LAST
        return Layout.CHANNELS_FIRST

    def is_packed(self, layout: Layout = Layout.CHANNELS_FIRST) -> bool:
        """With one channel or one position, a tensor is packed in both layouts."""
        return _is_packed(self.shape, self.strides, layout)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the tensor fills an aligned block from its start."""
        return self.aligned and self.is_packed(self.layout)

    def check_countable(self) -> None:
        """For tensors that no allocation keeps in bounds: empty ones, views and borrowed memory."""
        if not self._is_countable:
            raise InvalidArgumentError(
                f"shape {self.shape} with strides {self.strides} is too large: a tensor spans "
                "fewer than 2**60 elements, with an empty axis counted as 1"
            )

    @cached_property
    def _is_countable(self) -> bool:
        return max(math.prod(size or 1 for size in self.shape), self.span) < MAX_ELEMENTS

    def overlaps_itself(self) -> bool:
        """False when the axes nest, so that every element has its own address."""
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
