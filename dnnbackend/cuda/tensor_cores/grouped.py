"""2-D convolution of 16-bit data in groups of 8 to 64 channels, forward and backward data."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import attrs

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores.grid import Grid
from dnnbackend.cuda.tensor_cores.operands import (
    HANDLES,
    PIECE_BYTES,
    Operands,
    can_run,
    tile_sums_bytes,
)
from dnnbackend.gpu.kernels.axes import radix_fields
from dnnbackend.ops.convolution import ConvolutionBase, filter_reach
from dnnbackend.planning.runner import Launch, Runner
from dnnbackend.runtime.dtypes import HALVES

_WIDTHS = range(8, 65, 8)  # of a group
_MOST_TAPS = 49  # the kernel unrolls them
_OFFERED = 2
_BLOCK_CHANNELS = 32, 64
_WARPS = (4, 16), (4, 32), (4, 64), (8, 16), (8, 32)  # how many, and the pixels of each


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
        if operands.is_backward:
            return cls(*shared, stride=1, spread=stride, padding=reach - 1 - before)
        return cls(*shared, stride=stride, spread=1, padding=before)

    def under(self, outputs: int) -> int:
        """How many positions the windows of so many adjacent outputs cover."""
        return (outputs - 1) * self.stride + self.reach

    @property
    def fields(self) -> list[int]:
        return [self.x_size, self.stride, self.dilation, self.padding]


@attrs.frozen
class _Tiling:
    """A block has `groups` groups of a tile of y, which is `width` wide and as high as fits."""

    operands: Operands
    vertical: _Axis
    horizontal: _Axis
    warps: int
    warp_pixels: int
    groups: int
    width: int

    @property
    def pixels(self) -> int:
        return self.warps * self.warp_pixels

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
        """The blocks along the groups, across and down."""
        groups, columns = self.operands.problem.conv.groups, self.horizontal.y_size
        return (
            -(-groups // self.groups),
            -(-columns // self.width),
            -(-self.stacked_rows // self.height),
        )

    @property
    def grid(self) -> Grid:
        operands, w = self.operands, self.operands.problem.w
        w_rows = self.groups * w.shape[0] // operands.problem.conv.groups
        w_pieces = w_rows * (math.prod(w.shape[1:]) // operands.piece | 1)
        x_pieces = self.patch_pixels * (self.groups * operands.channels // operands.piece | 1)
        filters, inputs_bytes = (
            self.groups * operands.filters,
            (1 + w_pieces + x_pieces) * PIECE_BYTES,
        )
        return Grid(
            blocks=math.prod(self.counts),
            threads=32 * self.warps,
            shared_bytes=max(inputs_bytes, tile_sums_bytes(self.pixels, filters)),
            loaded_bytes=operands.loaded_bytes(x_pieces, w_pieces),
            steps=1,
            sums=self.pixels * filters,
        )

    @property
    def name(self) -> str:
        return f"grouped_{self.warps}x{self.warp_pixels}x{self.groups}"

    def prepare(self, device: CudaDevice) -> Launch:
        operands, vertical, horizontal = self.operands, self.vertical, self.horizontal
        macros = {
            "GROUP_CHANNELS": operands.channels,
            "GROUP_FILTERS": operands.filters,
            "BLOCK_GROUPS": self.groups,
            "WARP_PIXELS": self.warp_pixels,
            **dict(zip(("WINDOW_H", "WINDOW_W"), operands.problem.w.shape[2:], strict=True)),
            "TRANSPOSED": operands.is_backward,
            "SPREAD_H": vertical.spread,
            "SPREAD_W": horizontal.spread,
        }
        batch, groups = operands.y.shape[0], operands.problem.conv.groups
        fields = [batch, groups, horizontal.y_size, self.height, self.patch_pixels]
        widths = self.width, horizontal.under(self.width)
        heights = vertical.y_size, vertical.under(vertical.y_size)
        for size in *self.counts[:2], *widths, *heights:
            fields += radix_fields(size)
        fields += *vertical.fields, *horizontal.fields
        return operands.launch(device, "grouped", macros, fields, self.grid)


def _tilings(operands: Operands, device: CudaDevice) -> Iterator[_Tiling]:
    """For each size of block, the best of some ways to cut y into strips of equal width."""
    axes = _Axis.of(operands, 0), _Axis.of(operands, 1)
    columns, width = axes[1].y_size, max(operands.channels, operands.filters)
    counts = {max(min(each // width, operands.problem.conv.groups), 1) for each in _BLOCK_CHANNELS}
    for groups, (warps, warp_pixels) in itertools.product(sorted(counts), _WARPS):
        strips = {-(-columns // widest) for widest in (8, 16, 32, 64, warps * warp_pixels)}
        tilings = [
            _Tiling(operands, *axes, warps, warp_pixels, groups, -(-columns // count))
            for count in sorted(strips)
        ]
        if fitting := [each for each in tilings if each.grid.shared_bytes <= device.shared_bytes]:
            yield min(fitting, key=lambda each: each.grid.nanoseconds(device))


def runners(device: CudaDevice, problem: ConvolutionBase) -> Iterator[Runner]:
    operands = Operands(problem)
    if (
        problem.kind != "backward_filter"
        and problem.dtype in HALVES
        and problem.x.rank == 4
        and operands.channels in _WIDTHS
        and operands.filters in _WIDTHS
        and math.prod(problem.w.shape[2:]) <= _MOST_TAPS
        and can_run(device, problem)
    ):
        tilings = sorted(_tilings(operands, device), key=lambda each: each.grid.nanoseconds(device))
        for tiling in tilings[:_OFFERED]:
            prepare = partial(tiling.prepare, device)
            yield Runner(
                tiling.name,
                prepare=prepare,
                handles=HANDLES,
                deterministic=True,
                last_resort=problem.conv.groups == 1,
            )
