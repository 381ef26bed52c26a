"""How pipelined.cu deals out a layer's tiles, and what its blocks keep in shared memory."""

import math

import attrs

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores.layer import ITEM_BYTES, Layer, is_in_pieces
from dnnbackend.gpu.kernels.axes import power_of_two
from dnnbackend.gpu.kernels.source import WARP
from dnnbackend.ops.features import Feature
from dnnbackend.runtime.spec import Shape

BARRIER_BYTES = 512
MOST_STAGES = 16
GATE_ROWS = 8  # the samples whose gates a stage holds

_WIDEST_BOX = 64  # columns, which are the 128 bytes of a swizzle
_SWIZZLE_PERIOD = 1024  # bytes
_RESERVED_BYTES = 1024  # of a multiprocessor's shared memory, for each block
_MOST_TAPS = 25  # of a step, whose products are unrolled
_BAND, _CACHED_BYTES = 16, 12 << 20
_REGISTERS = 512  # of a multiprocessor, for each thread of a warpgroup
_PRODUCER_REGISTERS, _SPARE_REGISTERS = 32, 48


@attrs.frozen
class Tile:
    """What a team computes, and how. pipelined.cu explains the terms."""

    rows: int
    columns: int
    teams: int = 1
    members: int = 1
    splits: int = 1
    in_patches: bool = False

    @property
    def name(self) -> str:
        options = {"t": self.teams, "m": self.members, "s": self.splits}
        suffix = "".join(f"_{letter}{count}" for letter, count in options.items() if count > 1)
        return f"pipelined_{self.rows}x{self.columns}{suffix}{'_p' * self.in_patches}"

    @property
    def warpgroups(self) -> int:
        return self.teams * self.members

    @property
    def box_columns(self) -> int:
        return math.gcd(self.columns, _WIDEST_BOX)

    @property
    def registers(self) -> int:
        """What a team's threads need to be given, or 0 if an even share is enough."""
        share = _REGISTERS // (self.warpgroups + 1) // 8 * 8
        if self.rows * self.columns // (4 * WARP * self.members) + _SPARE_REGISTERS <= share:
            return 0
        return (share + (share - _PRODUCER_REGISTERS) // self.warpgroups) // 8 * 8


@attrs.frozen
class Step:
    """What one stage of the ring holds."""

    depth: int
    window: Shape  # the taps that it serves
    patch: tuple[int, int]  # the height and width of its pixels
    x_bytes: int
    w_bytes: int


@attrs.frozen
class Schedule:
    """`steps` and `tiles` are those of the whole layer."""

    layer: Layer
    tile: Tile
    step: Step
    steps: int
    row_tiles: tuple[int, int, int]  # by sample, down and across
    column_tiles: int
    blocks: int
    keeps_w: bool = False
    stages: int = 0

    @property
    def tiles(self) -> int:
        return math.prod(self.row_tiles) * self.column_tiles

    @property
    def turns(self) -> int:
        """The most tiles that a block gets."""
        return -(-self.tiles * self.tile.splits // self.blocks)

    @property
    def steps_per_turn(self) -> int:
        return -(-self.steps // self.tile.splits)

    @property
    def band(self) -> int:
        """How many tiles down share their w, where the cache cannot hold all of it."""
        is_read_again = self.turns > 1 and not self.keeps_w
        return _BAND if is_read_again and self.layer.w.nbytes > _CACHED_BYTES else 1

    @property
    def buffers(self) -> int:
        """A warp has room for all its results only if they are few, or a side input needs it."""
        tile = self.tile
        columns = tile.rows // (64 * tile.members) * tile.columns
        kept = columns if self.layer.side_input else min(columns, 2 * _WIDEST_BOX)
        return kept // tile.box_columns

    @property
    def stage_bytes(self) -> int:
        return self.step.x_bytes + (0 if self.keeps_w else self.step.w_bytes)

    @property
    def shared_bytes(self) -> int:
        tile, step = self.tile, self.step
        if tile.splits > 1:
            results = 4 * tile.rows * tile.columns
        else:
            results = tile.warpgroups * self.buffers * 64 * tile.box_columns * ITEM_BYTES
        lines = 8 * step.depth * self.steps_per_turn if self.layer.prologue.has_norm else 0
        kept = self.steps * step.w_bytes if self.keeps_w else 0
        return results + self.stages * self.stage_bytes + kept + BARRIER_BYTES + lines

    def within(self, room: int, enough: int) -> "Schedule | None":
        """With all the stages that fit in so many bytes, unless those are not enough."""
        useful = min(MOST_STAGES, self.turns * self.steps_per_turn)
        stages = min(useful, self.stages + (room - self.shared_bytes) // self.stage_bytes)
        return attrs.evolve(self, stages=stages) if stages >= min(useful, enough) else None


def blocks_apart(device: CudaDevice, splits: int) -> int:
    """How many blocks can have a multiprocessor each. Large clusters leave a few unused."""
    return device.multiprocessors if splits <= 2 else device.multiprocessors * 10 // 11


def claimed_bytes(device: CudaDevice, schedule: Schedule) -> int:
    """Blocks that start early would crowd onto the idle multiprocessors, if two fitted on one."""
    fit_apart = schedule.blocks <= blocks_apart(device, schedule.tile.splits)
    return max(schedule.shared_bytes, device.shared_bytes // 2 if fit_apart else 0)


def _suits(layer: Layer, tile: Tile) -> bool:
    if tile.splits > 1 and not is_in_pieces(layer.y):
        return False
    if tile.in_patches:
        is_dense = layer.problem.features.isdisjoint([Feature.STRIDE, Feature.DILATION])
        return is_dense and 1 < layer.taps <= _MOST_TAPS
    prologue = layer.prologue
    return prologue.gate is None or tile.rows <= (GATE_ROWS - 1) * prologue.rows_per_sample


def _step(layer: Layer, tile: Tile) -> Step:
    depth = min(_WIDEST_BOX, max(16, power_of_two(layer.channels)))
    window = layer.problem.w.shape[2:] if tile.in_patches else (1, 1)
    patch = tile.rows // 8 + window[0] - 1, 8 + window[1] - 1
    x_bytes = (math.prod(patch) + (GATE_ROWS if layer.prologue.gate else 0)) * depth * ITEM_BYTES
    w_bytes = math.prod(window) * tile.columns * depth * ITEM_BYTES
    return Step(depth, window, patch, x_bytes + -x_bytes % _SWIZZLE_PERIOD, w_bytes)


def _row_tiles(layer: Layer, tile: Tile) -> tuple[int, int, int]:
    if not tile.in_patches:
        return 1, 1, -(-layer.rows // tile.rows)
    samples, _, height, width = layer.problem.y.shape
    return samples, -(-height // (tile.rows // 8)), -(-width // 8)


def schedule(device: CudaDevice, layer: Layer, tile: Tile) -> Schedule | None:
    """None if the tile does not suit the layer."""
    if not _suits(layer, tile):
        return None
    step, row_tiles = _step(layer, tile), _row_tiles(layer, tile)
    steps = layer.taps // math.prod(step.window) * -(-layer.channels // step.depth)
    if steps < tile.splits:
        return None
    column_tiles = -(-layer.columns // tile.columns)
    tiles = math.prod(row_tiles) * column_tiles
    most, room = device.multiprocessors, device.shared_bytes
    blocks = tiles * tile.splits if tile.splits > 1 else min(tiles, most)
    plain = Schedule(layer, tile, step, steps, row_tiles, column_tiles, blocks)
    fewest, plenty = (2, 2) if tile.in_patches else (3, 4)
    if blocks > blocks_apart(device, tile.splits):  # two blocks must share a multiprocessor
        return plain.within((room - _RESERVED_BYTES) // 2, fewest)
    # A block can keep w if all its tiles have the same columns.
    if tile.splits == 1 and column_tiles <= most < tiles:
        keeping = attrs.evolve(plain, blocks=most - most % column_tiles, keeps_w=True)
        if keeping.turns <= 1.1 * plain.turns and (fitted := keeping.within(room, plenty)):
            return fitted
    return plain.within(room, fewest)
