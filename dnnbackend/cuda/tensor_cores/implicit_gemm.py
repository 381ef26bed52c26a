"""Forward convolution of 16-bit or int8 data, with any strides and any epilogue."""

import math
from collections.abc import Iterator
from functools import partial

import attrs

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores.operands import (
    HANDLES,
    PIECE_BYTES,
    Operands,
    can_run,
    tile_sums_bytes,
)
from dnnbackend.gpu.kernels.axes import radix_fields
from dnnbackend.ops.activation import IDENTITY
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.planning.runner import Launch, Runner
from dnnbackend.runtime.dtypes import int8

_OFFERED = 2


@attrs.frozen
class _Tile:
    """What a block computes, and how. implicit_gemm.cu explains the terms."""

    pixels: int
    filters: int
    warps: tuple[int, int, int]  # down, across and deep
    depth: int
    stages: int

    @property
    def name(self) -> str:
        return f"implicit_gemm_{self.pixels}x{self.filters}x{self.depth}_{self.threads // 32}"

    @property
    def threads(self) -> int:
        return 32 * math.prod(self.warps)


_TILES = (
    _Tile(128, 128, (2, 2, 1), 4, 4),
    _Tile(128, 128, (2, 4, 1), 8, 3),
    _Tile(128, 96, (4, 2, 1), 4, 4),
    _Tile(128, 64, (4, 1, 1), 4, 3),
    _Tile(128, 32, (4, 1, 1), 4, 3),
    _Tile(64, 96, (2, 2, 1), 4, 4),
    _Tile(64, 64, (2, 2, 1), 8, 4),
    _Tile(64, 32, (2, 1, 2), 8, 4),
    _Tile(32, 32, (2, 1, 4), 16, 4),
)


@attrs.frozen
class _Product:
    """A convolution as a matrix product for each group."""

    operands: Operands

    @property
    def pixels(self) -> int:
        return self.operands.y.size // self.operands.y.shape[1]

    @property
    def pieces_per_tap(self) -> int:
        return -(-self.operands.channels // self.operands.piece)

    @property
    def pieces(self) -> int:
        return self.pieces_per_tap * math.prod(self.operands.problem.w.shape[2:])

    def filter_tiles(self, tile: _Tile) -> int:
        return -(-self.operands.filters // tile.filters)

    def blocks(self, tile: _Tile) -> int:
        groups = self.operands.problem.conv.groups
        return -(-self.pixels // tile.pixels) * groups * self.filter_tiles(tile)

    def steps(self, tile: _Tile) -> int:
        return -(-self.pieces // tile.depth)

    def shared_bytes(self, tile: _Tile) -> int:
        stage = (tile.pixels + tile.filters) * tile.depth * PIECE_BYTES
        sums = tile_sums_bytes(tile.pixels, tile.filters, tile.warps[2])
        return max(min(tile.stages, self.steps(tile)) * stage, sums)

    def cost(self, tile: _Tile, device: CudaDevice) -> float:
        waves = -(-self.blocks(tile) // device.multiprocessors)
        loads = (tile.pixels + tile.filters) * self.steps(tile) * tile.depth * PIECE_BYTES
        return waves * (loads + 6 * tile.pixels * tile.filters)

    def prepare(self, tile: _Tile, device: CudaDevice) -> Launch:
        operands, problem = self.operands, self.operands.problem
        conv, window = problem.conv, problem.w.shape[2:]
        macros = {
            "AXES": len(window),
            "POINTWISE": math.prod(window) == 1 and Feature.PADDING not in problem.features,
            "TILE_PIXELS": tile.pixels,
            "TILE_FILTERS": tile.filters,
            **dict(zip(("WARPS_DOWN", "WARPS_ACROSS", "WARPS_DEEP"), tile.warps, strict=True)),
            "DEPTH": tile.depth,
            "STAGES": tile.stages,
        }
        fields = [self.pixels, operands.channels, operands.filters, self.pieces]
        for size in self.filter_tiles(tile), conv.groups, self.pieces_per_tap:
            fields += radix_fields(size)
        for axis, (before, _) in enumerate(conv.padding):
            fields += *radix_fields(problem.y.shape[2 + axis]), *radix_fields(window[axis])
            fields += problem.x.shape[2 + axis], conv.stride[axis], conv.dilation[axis], before
        sizes = self.blocks(tile), tile.threads, self.shared_bytes(tile)
        return operands.launch(device, "implicit_gemm", macros, fields, *sizes)


def _beats_cudnn(product: _Product) -> bool:
    problem = product.operands.problem
    activation = getattr(problem, "activation", IDENTITY)
    return problem.dtype == int8 or (
        activation.mode not in ("identity", "relu")
        and product.pieces <= 128
        and problem.conv.groups == 1
    )


def runners(device: CudaDevice, problem: ConvolutionBase) -> Iterator[Runner]:
    if problem.kind != "forward" or problem.x.rank < 4 or not can_run(device, problem):
        return
    product = _Product(Operands(problem))
    tiles = [tile for tile in _TILES if product.shared_bytes(tile) <= device.shared_bytes]
    for tile in sorted(tiles, key=lambda tile: product.cost(tile, device))[:_OFFERED]:
        prepare = partial(product.prepare, tile, device)
        yield Runner(
            tile.name,
            prepare=prepare,
            handles=HANDLES,
            deterministic=True,
            last_resort=not _beats_cudnn(product),
        )
