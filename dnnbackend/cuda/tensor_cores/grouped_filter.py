"""The filter gradient of groups of 8 to 64 channels."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import attrs

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.filter_parts import summed
from dnnbackend.cuda.tensor_cores.grid import Grid, fastest
from dnnbackend.cuda.tensor_cores.operands import HANDLES, PIECE_BYTES, Operands
from dnnbackend.cuda.tensor_cores.patches import Tiling
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.dtypes import float32
from dnnbackend.runtime.spec import Layout, TensorSpec

_WARPS = 8
_MOST_PRODUCTS = 40  # that a warp's registers hold
_BLOCK_CHANNELS = 32, 64
_TILE_PIXELS = 64, 128, 256
_BLOCKS_PER_MULTIPROCESSOR = 1, 2


def _warp_products(operands: Operands, groups: int) -> int:
    rows = -(-math.prod(operands.problem.w.shape[1:]) // 16)
    return -(-rows * groups // _WARPS) * operands.filters // 8


def _block_groups(operands: Operands, channels: int) -> int | None:
    """How many groups share a block's warps, if even one group's sums fit in their registers."""
    most = min(max(channels // operands.channels, 1), operands.problem.conv.groups)
    counts = (n for n in (8, 4, 2, 1) if n <= most)
    return next((n for n in counts if _warp_products(operands, n) <= _MOST_PRODUCTS), None)


@attrs.frozen
class _Block:
    tiling: Tiling
    shares: int  # the blocks that divide a group's tiles among them

    @property
    def name(self) -> str:
        return f"grouped_{self.tiling.pixels}x{self.tiling.groups}_{self.shares}"

    @property
    def grid(self) -> Grid:
        tiling, operands = self.tiling, self.tiling.operands
        group_blocks, across, down = tiling.counts
        steps, filters = -(-across * down // self.shares), tiling.groups * operands.filters
        pieces = tiling.patch_pieces + tiling.pixels * (filters // operands.piece | 1)
        return Grid(
            blocks=self.shares * group_blocks,
            threads=32 * _WARPS,
            shared_bytes=(1 + pieces) * PIECE_BYTES + 4 * tiling.pixels,
            loaded_bytes=steps * operands.loaded_bytes(pieces, 0),
            steps=steps,
            sums=filters * math.prod(operands.problem.w.shape[1:]),
            writes_parts=self.shares > 1,
        )

    def _writing(self, device: CudaDevice, problem: ConvolutionBase) -> Runner:
        macros = {
            **self.tiling.macros,
            "PART": problem.w.dtype,
            "ACCUMULATE": bool(problem.updated),
        }
        arguments = device, "patches grouped_filter", macros, self.tiling.fields, self.grid
        prepare = partial(Operands(problem).launch, *arguments)
        return Runner(self.name, prepare=prepare, handles=HANDLES, deterministic=True)

    def runner(self, device: CudaDevice) -> Runner:
        problem = self.tiling.operands.problem
        if self.shares == 1:
            return self._writing(device, problem)
        part = TensorSpec.packed(problem.w.shape, float32, Layout.CHANNELS_LAST)
        parts = TensorSpec((self.shares, *part.shape), float32, (part.size, *part.strides))
        each = self._writing(device, problem.with_operands({"dw": part}, accumulate=False))
        return summed(device, problem, parts, problem.w, each)


def _blocks(device: CudaDevice, operands: Operands) -> Iterator[_Block]:
    counts = {_block_groups(operands, channels) for channels in _BLOCK_CHANNELS}
    for groups, pixels in itertools.product(sorted(filter(None, counts)), _TILE_PIXELS):
        for tiling in Tiling.each(operands, groups, pixels):
            group_blocks, across, down = tiling.counts
            yield _Block(tiling, shares=1)
            for count in _BLOCKS_PER_MULTIPROCESSOR:
                shares = min(count * device.multiprocessors // group_blocks, across * down)
                yield _Block(tiling, max(shares, 1))


def runners(device: CudaDevice, operands: Operands) -> Iterator[Runner]:
    for block in fastest(device, _blocks(device, operands)):
        yield block.runner(device)
