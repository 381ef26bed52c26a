"""Convolution in groups of 8 to 64 channels, forward and backward data."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import attrs

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores.grid import Grid, fastest
from dnnbackend.cuda.tensor_cores.operands import HANDLES, PIECE_BYTES, Operands, tile_sums_bytes
from dnnbackend.cuda.tensor_cores.patches import Tiling
from dnnbackend.planning.runner import Launch, Runner

_BLOCK_CHANNELS = 32, 64
_BLOCKS = (4, 64), (4, 128), (4, 256), (8, 128), (8, 256)  # warps and pixels


@attrs.frozen
class _Block:
    tiling: Tiling
    warps: int

    @property
    def name(self) -> str:
        return f"grouped_{self.tiling.pixels}x{self.tiling.groups}_{self.warps}"

    @property
    def grid(self) -> Grid:
        tiling, operands = self.tiling, self.tiling.operands
        w, filters = operands.problem.w, tiling.groups * operands.filters
        w_rows = tiling.groups * w.shape[0] // operands.problem.conv.groups
        w_pieces = w_rows * (math.prod(w.shape[1:]) // operands.piece | 1)
        inputs_bytes = (1 + w_pieces + tiling.patch_pieces) * PIECE_BYTES
        return Grid(
            blocks=math.prod(tiling.counts),
            threads=32 * self.warps,
            shared_bytes=max(inputs_bytes, tile_sums_bytes(tiling.pixels, filters)),
            loaded_bytes=operands.loaded_bytes(tiling.patch_pieces, w_pieces),
            steps=1,
            sums=tiling.pixels * filters,
        )

    def prepare(self, device: CudaDevice) -> Launch:
        operands = self.tiling.operands
        macros = {**self.tiling.macros, "TRANSPOSED": operands.is_backward_data}
        return operands.launch(device, "patches grouped", macros, self.tiling.fields, self.grid)


def _blocks(operands: Operands) -> Iterator[_Block]:
    width, most = max(operands.channels, operands.filters), operands.problem.conv.groups
    counts = {max(min(channels // width, most), 1) for channels in _BLOCK_CHANNELS}
    for groups, (warps, pixels) in itertools.product(sorted(counts), _BLOCKS):
        yield from (_Block(tiling, warps) for tiling in Tiling.each(operands, groups, pixels))


def runners(device: CudaDevice, operands: Operands) -> Iterator[Runner]:
    for block in fastest(device, _blocks(operands)):
        prepare = partial(block.prepare, device)
        yield Runner(block.name, prepare=prepare, handles=HANDLES, deterministic=True)
