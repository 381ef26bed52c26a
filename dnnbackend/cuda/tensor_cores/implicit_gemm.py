"""Forward convolution of 16-bit or int8 data, with any strides and any epilogue."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import attrs

from dnnbackend.cuda.device import HOPPER, CudaDevice
from dnnbackend.cuda.groups import are_ragged
from dnnbackend.cuda.tensor_cores.grid import Grid, fastest
from dnnbackend.cuda.tensor_cores.operands import (
    HANDLES,
    PIECE_BYTES,
    Operands,
    tile_sums_bytes,
)
from dnnbackend.cuda.tensor_cores.pipelined import product_macros
from dnnbackend.gpu.kernels.axes import radix_fields
from dnnbackend.ops.activation import IDENTITY
from dnnbackend.ops.features import Feature
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.problem import INDEX_LIMIT
from dnnbackend.planning.runner import Launch, Runner
from dnnbackend.runtime.dtypes import HALVES, int8
from dnnbackend.runtime.spec import Layout

_SHALLOW = 256  # with no more terms in a sum, memory limits the speed
_DEEPEST_IN_SHORT_LOADS = 1024  # terms; beyond that, a padded copy may pay
_NARROW_GROUP = 32  # channels
_SHORT_PRODUCT_FLOPS = 1 << 29
_SHORTEST_COPY = 4  # bytes that can be loaded in the background
_WARPGROUPS_SHARE = 0.85  # of a byte's cost, since they do not move it through registers


@attrs.frozen
class _Tile:
    """What a block computes, and how. implicit_gemm.cu explains the terms."""

    pixels: int
    filters: int
    warps: tuple[int, int, int]  # down, across and deep
    depth: int
    stages: int
    by_warpgroups: bool = False

    @property
    def name(self) -> str:
        name = f"implicit_gemm_{self.pixels}x{self.filters}x{self.depth}_{self.threads // 32}"
        return name + "_w" * self.by_warpgroups

    @property
    def threads(self) -> int:
        return 32 * math.prod(self.warps)


_TILES = (
    _Tile(128, 128, (2, 4, 1), 8, 3),
    _Tile(128, 64, (2, 2, 1), 8, 3),
    _Tile(128, 64, (4, 1, 1), 4, 3),
    _Tile(128, 32, (4, 1, 1), 4, 3),
    _Tile(64, 96, (2, 2, 1), 4, 4),
    _Tile(64, 64, (2, 2, 1), 8, 4),
    _Tile(64, 64, (2, 2, 1), 4, 4),
    _Tile(64, 64, (2, 2, 2), 16, 3),
    _Tile(64, 32, (2, 1, 2), 8, 4),
    _Tile(32, 32, (2, 1, 4), 16, 4),
    _Tile(16, 32, (1, 1, 4), 16, 6),
    _Tile(64, 128, (2, 2, 1), 2, 2),
    _Tile(128, 128, (8, 1, 1), 8, 3, by_warpgroups=True),
    _Tile(128, 64, (8, 1, 1), 8, 3, by_warpgroups=True),
    _Tile(64, 128, (4, 2, 1), 8, 4, by_warpgroups=True),
    _Tile(64, 64, (4, 2, 1), 8, 6, by_warpgroups=True),
)


class Phases(NamedTuple):
    """Along one spatial axis. See `Phase` in implicit_gemm.cu."""

    size: int = 1
    w_stride: int = 0
    y_stride: int = 0


@attrs.frozen
class _Product:
    """A convolution as a matrix product for each group and phase."""

    operands: Operands
    phases: tuple[Phases, ...] = ()

    @property
    def pixels(self) -> int:
        return self.operands.y.size // self.operands.y.shape[1]

    @property
    def has_few_channels(self) -> bool:
        """Whether padding each tap to a whole piece would more than double the depth."""
        return 2 * self.operands.channels <= self.operands.piece

    @property
    def terms_per_tap(self) -> int:
        channels = self.operands.channels
        return channels if self.has_few_channels else -(-channels // self.operands.piece)

    @property
    def terms(self) -> int:
        return self.terms_per_tap * math.prod(self.operands.problem.w.shape[2:])

    @property
    def pieces(self) -> int:
        return -(-self.terms // self.operands.piece) if self.has_few_channels else self.terms


@attrs.frozen
class _Block:
    product: _Product
    tile: _Tile

    @property
    def name(self) -> str:
        return self.tile.name

    @property
    def filter_tiles(self) -> int:
        return -(-self.product.operands.filters // self.tile.filters)

    @property
    def grid(self) -> Grid:
        product, tile, operands = self.product, self.tile, self.product.operands
        products = operands.problem.conv.groups * math.prod(each.size for each in product.phases)
        steps = -(-product.pieces // tile.depth)
        stage_bytes = (tile.pixels + tile.filters) * tile.depth * PIECE_BYTES
        sums_bytes = tile_sums_bytes(tile.pixels, tile.filters, tile.warps[2])
        depth = steps * tile.depth
        loaded_bytes = operands.loaded_bytes(tile.pixels * depth, tile.filters * depth)
        return Grid(
            blocks=-(-product.pixels // tile.pixels) * products * self.filter_tiles,
            threads=tile.threads,
            shared_bytes=max(min(tile.stages, steps) * stage_bytes, sums_bytes),
            loaded_bytes=int(loaded_bytes * (_WARPGROUPS_SHARE if tile.by_warpgroups else 1)),
            steps=steps,
            sums=tile.pixels * tile.filters,
        )

    def _macros(self) -> dict[str, Any]:
        product, tile, problem = self.product, self.tile, self.product.operands.problem
        window, sums = problem.w.shape[2:], tile.pixels * tile.filters * tile.warps[2]
        macros: dict[str, Any] = {
            "AXES": len(window),
            "POINTWISE": math.prod(window) == 1 and Feature.PADDING not in problem.features,
            "PHASES": bool(product.phases),
            "FEW_CHANNELS": product.has_few_channels,
            "TILE_PIXELS": tile.pixels,
            "TILE_FILTERS": tile.filters,
            **dict(zip(("WARPS_DOWN", "WARPS_ACROSS", "WARPS_DEEP"), tile.warps, strict=True)),
            "ROW_PIECES": tile.depth,
            "STAGES": tile.stages,
            # The compiler would take a few registers more, and leave room for only one block.
            "FEWEST_BLOCKS": 2 if tile.by_warpgroups and sums == 64 * tile.threads else 0,
        }
        if tile.by_warpgroups:
            columns = tile.filters // tile.warps[1]
            macros |= {"TILE_COLUMNS": columns, "DEPTH": tile.depth * product.operands.piece}
            macros |= product_macros(columns, problem.dtype)
        return macros

    def _fields(self) -> list[int]:
        product, operands = self.product, self.product.operands
        problem, conv = operands.problem, operands.problem.conv
        adjoin = bool(product.phases) or problem.w.is_packed(Layout.CHANNELS_LAST)
        fields = [product.pixels, operands.channels, operands.filters, product.terms]
        fields += self.grid.steps, product.pieces if adjoin else 0
        for size in self.filter_tiles, conv.groups, product.terms_per_tap:
            fields += radix_fields(size)
        for axis, (before, _) in enumerate(conv.padding):
            for size in problem.y.shape[2 + axis], problem.w.shape[2 + axis]:
                fields += radix_fields(size)
            fields += problem.x.shape[2 + axis], conv.stride[axis], conv.dilation[axis], before
            phases = product.phases[axis] if product.phases else Phases()
            fields += *radix_fields(phases.size), phases.w_stride, phases.y_stride
        return fields

    def prepare(self, device: CudaDevice) -> Launch:
        files = "copy_engine warpgroup " * self.tile.by_warpgroups + "implicit_gemm"
        operands = self.product.operands
        return operands.launch(device, files, self._macros(), self._fields(), self.grid)


def _tiles(device: CudaDevice, operands: Operands) -> list[_Tile]:
    """Where warpgroups can be fed fast enough, their tiles replace the others of the same size."""
    loads_ahead = operands.shortest_load >= _SHORTEST_COPY
    if not (device.capability == HOPPER and operands.problem.dtype in HALVES and loads_ahead):
        return [tile for tile in _TILES if not tile.by_warpgroups]
    return list({(tile.pixels, tile.filters, tile.depth): tile for tile in _TILES}.values())


def _misses_vendors_vectors(operands: Operands) -> bool:
    """Whether channels adjoin but fill no vectors, so that the vendors pad or use older kernels."""
    runs = operands.x_run, operands.w_run, operands.y_run
    is_too_deep = math.prod(operands.problem.w.shape[1:]) > _DEEPEST_IN_SHORT_LOADS
    loads_keep_up = operands.shortest_load == PIECE_BYTES or not is_too_deep
    return 0 < min(runs) < operands.piece and loads_keep_up


def _is_fastest(product: _Product) -> bool:
    """Whether to rank it first. cuDNN's long products are nearly twice as fast on Hopper."""
    operands, problem = product.operands, product.operands.problem
    if product.phases:  # cuDNN needs a second pass for the bias
        return True
    if problem.dtype == int8:
        return problem.conv.groups == 1 or not product.has_few_channels
    saves_a_pass = getattr(problem, "activation", IDENTITY).mode not in ("identity", "relu")
    is_in_pieces = operands.shortest_load == PIECE_BYTES
    if problem.conv.groups > 1 and is_in_pieces:
        return are_ragged(problem) or saves_a_pass
    if problem.conv.groups > 1:
        return operands.channels > _NARROW_GROUP and _misses_vendors_vectors(operands)
    if product.has_few_channels:  # cuDNN is fast only with four or more adjacent ones
        return operands.channels < 4 or operands.x.strides[1] != 1
    if _misses_vendors_vectors(operands):
        return True
    is_shallow = math.prod(problem.w.shape[1:]) <= _SHALLOW
    if not is_in_pieces:  # cuDNN would transpose, or pad
        return is_shallow and isinstance(problem, FusedConvolutionProblem)
    return saves_a_pass and (is_shallow or problem.flops < _SHORT_PRODUCT_FLOPS)


def _has_near_corners(operands: Operands) -> bool:
    """Whether 32 bits hold the offset of a corner in the padding, and a tap's offset from there."""
    axes = zip(operands.problem.conv.padding, operands.x.strides[2:], strict=True)
    return sum(before * abs(step) for (before, _), step in axes) < INDEX_LIMIT // 2


def runners(
    device: CudaDevice, operands: Operands, phases: tuple[Phases, ...] = ()
) -> Iterator[Runner]:
    if not _has_near_corners(operands):
        return
    product = _Product(operands, phases)
    for block in fastest(device, (_Block(product, tile) for tile in _tiles(device, operands))):
        yield Runner(
            block.name,
            prepare=partial(block.prepare, device),
            handles=HANDLES,
            deterministic=True,
            last_resort=not _is_fastest(product),
        )
