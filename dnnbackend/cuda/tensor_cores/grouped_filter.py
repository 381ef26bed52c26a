"""The filter gradient of groups of 8 to 64 channels."""

import math
from collections.abc import Iterator
from functools import partial

import attrs

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.filter_parts import summed
from dnnbackend.cuda.tensor_cores.grid import Grid, fastest_first
from dnnbackend.cuda.tensor_cores.operands import HANDLES, PIECE_BYTES, Operands
from dnnbackend.cuda.tensor_cores.patches import Tiling
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.dtypes import float32
from dnnbackend.runtime.spec import Layout, TensorSpec

_WARPS = 8
_MOST_PRODUCTS = 40  # that a warp's registers hold
_BLOCK_CHANNELS = 64
_TILE_PIXELS = 64, 128, 256
_BLOCKS_PER_MULTIPROCESSOR = (1, 2)
_OFFERED = 2


def _warp_products(operands: Operands, groups: int) -> int:
    rows = -(-math.prod(operands.problem.w.shape[1:]) // 16)
    return -(-rows * groups // _WARPS) * operands.filters // 8


def _block_groups(operands: Operands) -> int | None:
    """How many groups share a block's warps, if even one group's sums fit in their registers."""
    most = min(_BLOCK_CHANNELS // operands.channels, operands.problem.conv.groups)
    fitting = [
        n for n in (8, 4, 2, 1) if n <= most and _warp_products(operands, n) <= _MOST_PRODUCTS
    ]
    return fitting[0] if fitting else None


@attrs.frozen
class _Block:
    tiling: Tiling
    shares: int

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
        )

    def runner(self, device: CudaDevice, name: str) -> Runner:
        problem, tiling = self.tiling.operands.problem, self.tiling
        part = TensorSpec.packed(problem.w.shape, float32, Layout.CHANNELS_LAST)
        parts = TensorSpec((self.shares, *part.shape), float32, (part.size, *part.strides))
        operands = Operands(problem.with_operands({"dw": part}))
        files = "patches grouped_filter"
        prepare = partial(operands.launch, device, files, tiling.macros, tiling.fields, self.grid)
        each = Runner(name, prepare=prepare, handles=HANDLES, deterministic=True)
        return summed(device, problem, parts, problem.w, each)


def _blocks(device: CudaDevice, operands: Operands, groups: int) -> Iterator[tuple[str, _Block]]:
    for pixels in _TILE_PIXELS:
        for tiling in Tiling.each(operands, groups, pixels):
            group_blocks, across, down = tiling.counts
            for count in _BLOCKS_PER_MULTIPROCESSOR:
                shares = max(min(count * device.multiprocessors // group_blocks, across * down), 1)
                yield f"grouped_{pixels}x{groups}_{count}", _Block(tiling, shares)


def runners(device: CudaDevice, operands: Operands) -> Iterator[Runner]:
    if groups := _block_groups(operands):
        fastest: dict[str, _Block] = {}
        for name, block in fastest_first(
            device, _blocks(device, operands, groups), lambda each: each[1].grid
        ):
            fastest.setdefault(name, block)
        for name, block in list(fastest.items())[:_OFFERED]:
            yield block.runner(device, name)
