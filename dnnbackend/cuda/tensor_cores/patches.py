"""How the kernels of narrow groups cut y into tiles, as patches.cu describes."""

import math
from collections.abc import Iterator
from typing import Any, Self

import attrs

from dnnbackend.cuda.tensor_cores.operands import Operands
from dnnbackend.gpu.kernels.axes import radix_fields
from dnnbackend.ops.convolution import filter_reach
from dnnbackend.runtime.dtypes import HALVES

_WIDTHS = range(8, 65, 8)  # of a group
_MOST_TAPS = 49  # the kernels unroll them
_STRIP_WIDTHS = 8, 16, 32, 64


def has_narrow_groups(operands: Operands) -> bool:
    problem = operands.problem
    return (
        problem.dtype in HALVES
        and problem.conv.groups > 1
        and problem.x.rank == 4
        and operands.channels in _WIDTHS
        and operands.filters in _WIDTHS
        and math.prod(problem.w.shape[2:]) <= _MOST_TAPS
    )


@attrs.frozen
class _Axis:
    """A spatial axis. Backward data is a convolution of stride 1, on dy spread out with zeros."""

    x_size: int
    y_size: int
    reach: int
    dilation: int
    stride: int
    spread: int
    padding: int

    @classmethod
    def of(cls, operands: Operands, axis: int) -> "_Axis":
        conv, window = operands.problem.conv, operands.problem.w.shape[2:]
        reach, stride = filter_reach(window, conv.dilation)[axis], conv.stride[axis]
        shared = operands.x.shape[2 + axis], operands.y.shape[2 + axis], reach, conv.dilation[axis]
        before, _ = conv.padding[axis]
        if operands.is_backward_data:
            return cls(*shared, stride=1, spread=stride, padding=reach - 1 - before)
        return cls(*shared, stride=stride, spread=1, padding=before)

    def under(self, outputs: int) -> int:
        """How many positions the windows of so many adjacent outputs cover."""
        return (outputs - 1) * self.stride + self.reach

    @property
    def fields(self) -> list[int]:
        return [self.x_size, self.stride, self.dilation, self.padding]


@attrs.frozen
class Tiling:
    """A tile is `groups` groups of up to `pixels` pixels, in rows of `width`."""

    operands: Operands
    vertical: _Axis
    horizontal: _Axis
    groups: int
    pixels: int
    width: int

    @classmethod
    def each(cls, operands: Operands, groups: int, pixels: int) -> Iterator[Self]:
        """Some ways to cut y into strips of equal width."""
        axes, columns = (_Axis.of(operands, 0), _Axis.of(operands, 1)), operands.y.shape[3]
        widths = [*(width for width in _STRIP_WIDTHS if width < pixels), pixels]
        for strips in sorted({-(-columns // width) for width in widths}):
            yield cls(operands, *axes, groups, pixels, -(-columns // strips))

    @property
    def stacked_rows(self) -> int:
        return self.operands.y.shape[0] * self.vertical.y_size

    @property
    def height(self) -> int:
        return min(self.pixels // self.width, self.stacked_rows)

    @property
    def patch_pixels(self) -> int:
        vertical, rows = self.vertical, self.vertical.y_size
        lowest_top = rows - math.gcd(self.height, rows)
        seams = (lowest_top + self.height - 1) // rows  # between two images in one tile
        height = vertical.under(self.height) + seams * max(vertical.reach - vertical.stride, 0)
        return height * self.horizontal.under(self.width)

    @property
    def counts(self) -> tuple[int, int, int]:
        """The tiles along the groups, across and down."""
        groups, columns = self.operands.problem.conv.groups, self.horizontal.y_size
        return (
            -(-groups // self.groups),
            -(-columns // self.width),
            -(-self.stacked_rows // self.height),
        )

    @property
    def patch_pieces(self) -> int:
        return self.patch_pixels * (self.groups * self.operands.channels // self.operands.piece | 1)

    @property
    def macros(self) -> dict[str, Any]:
        window = self.operands.problem.w.shape[2:]
        return {
            "GROUP_CHANNELS": self.operands.channels,
            "GROUP_FILTERS": self.operands.filters,
            "BLOCK_GROUPS": self.groups,
            "TILE_PIXELS": self.pixels,
            **dict(zip(("WINDOW_H", "WINDOW_W"), window, strict=True)),
            "SPREAD_H": self.vertical.spread,
            "SPREAD_W": self.horizontal.spread,
        }

    @property
    def fields(self) -> list[int]:
        """Those of `Arguments`, up to its `Operands`."""
        vertical, horizontal = self.vertical, self.horizontal
        fields = [self.operands.y.shape[0], self.operands.problem.conv.groups, horizontal.y_size]
        fields += self.height, math.prod(self.counts), self.patch_pixels
        widths = self.width, horizontal.under(self.width)
        heights = vertical.y_size, vertical.under(vertical.y_size)
        for size in *self.counts[:2], *widths, *heights:
            fields += radix_fields(size)
        return [*fields, *vertical.fields, *horizontal.fields]
