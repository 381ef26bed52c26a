"""How a convolution of small groups is divided among threads and blocks, and what that needs."""

import math

import attrs

from dnnbackend.gpu.kernels.source import VECTOR_BYTES, WARP
from dnnbackend.locks import cached_property
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.runtime.dtypes import DType, accumulator, int8, int32
from dnnbackend.runtime.spec import Shape, TensorSpec

_STAGED_BYTES = 20 << 10  # of filters in a block's shared memory
REGISTERS = 256  # of a thread, at most
_MAX_UNROLLED = 1024  # products
_MAX_SUMS = 256  # of one thread; with more, the kernel would be slow to compile and to run


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def in_3d(values: Shape, filler: int) -> Shape:
    """A value for each spatial axis, as depth, rows and columns."""
    return (filler,) * (3 - len(values)) + tuple(values)


@attrs.frozen
class Axis:
    """One spatial axis. `Forward` and `Backward` of tiles.cu explain its tiles."""

    window: int
    stride: int
    dilation: int
    padding: int
    size: int  # of the result
    is_backward: bool

    @property
    def _sparsity(self) -> int:
        return math.gcd(self.stride, self.dilation) if self.is_backward else 1

    @property
    def cell(self) -> int:
        """The positions of the result in one cell."""
        return self.stride // self._sparsity if self.is_backward else 1

    def count_in(self, cells: int) -> int:
        """About how many positions a tile reads."""
        if self.is_backward:
            return cells + ceil_div(self.window - 1, self.cell)
        return (cells - 1) * self.stride + self.window

    def tiles(self, cells: int) -> int:
        gap = self.dilation // self._sparsity
        count = ceil_div(self.size, self.cell * self._sparsity) + (self.cell - 1) * gap // self.cell
        runs, rest = divmod(count, cells * gap)
        return (runs * gap + min(rest, gap)) * self._sparsity


@attrs.frozen(slots=False)
class Layer:
    """A problem as the kernels see it: in three dimensions, from a source to a result."""

    problem: ConvolutionBase

    @property
    def is_backward(self) -> bool:
        return self.problem.kind == "backward_data"

    @property
    def sums_filter(self) -> bool:
        return self.problem.kind == "backward_filter"

    @property
    def source(self) -> TensorSpec:
        return self.problem.y if self.is_backward else self.problem.x

    @property
    def result(self) -> TensorSpec:
        return self.problem.x if self.is_backward else self.problem.y

    @property
    def side(self) -> TensorSpec:
        return self.problem.operands.get("side_input", self.result)

    @property
    def group_ins(self) -> int:
        return self.source.shape[1] // self.problem.conv.groups

    @property
    def group_outs(self) -> int:
        return self.result.shape[1] // self.problem.conv.groups

    @property
    def sum_type(self) -> DType:
        return int32 if self.problem.dtype == int8 else accumulator(self.problem.dtype)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        conv = self.problem.conv
        settings = zip(
            in_3d(self.problem.w.shape[2:], 1),
            in_3d(conv.stride, 1),
            in_3d(conv.dilation, 1),
            in_3d(tuple(before for before, _ in conv.padding), 0),
            in_3d(self.result.shape[2:], 1),
            strict=True,
        )
        return tuple(Axis(*each, self.is_backward) for each in settings)

    @cached_property
    def has_adjacent_columns(self) -> bool:
        images = self.source, self.result, self.side
        is_unit = all(spec.strides[-1] == 1 or spec.shape[-1] == 1 for spec in images)
        return is_unit and self.source.strides[1] != 1

    def vector(self, spec: TensorSpec, channels: int, columns: int) -> tuple[int, int]:
        """How many channels, or else columns, of a thread's can move in one access."""
        axis, wanted = (spec.rank - 1, columns) if self.has_adjacent_columns else (1, channels)
        steps = zip(spec.shape, spec.strides, strict=True)
        others = [step for at, (size, step) in enumerate(steps) if at != axis and size > 1]
        length = math.gcd(wanted, spec.shape[axis], VECTOR_BYTES // spec.dtype.itemsize, *others)
        if not spec.aligned or spec.strides[axis] != 1:
            length = 1
        return (1, length) if self.has_adjacent_columns else (length, 1)


@attrs.frozen(slots=False)
class Tile:
    """What one thread computes. Each tile is a separate kernel."""

    layer: Layer
    outs: int  # adjacent channels of the result
    rows: int  # this and `columns` count cells
    columns: int
    band: int  # how many rows of the window; only the filter gradient takes fewer than all

    @property
    def cells(self) -> Shape:
        return 1, self.rows, self.columns

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The layer's axes, with the part of the window that one thread covers."""
        depth, rows, columns = self.layer.axes
        if not self.layer.sums_filter:
            return depth, rows, columns
        return attrs.evolve(depth, window=1), attrs.evolve(rows, window=self.band), columns

    @cached_property
    def counts(self) -> Shape:
        """The tiles along each axis."""
        return tuple(map(Axis.tiles, self.axes, self.cells))

    @cached_property
    def count(self) -> int:
        return self.layer.result.shape[0] * math.prod(self.counts)

    @property
    def lane_count(self) -> int:
        return self.layer.result.shape[1] // self.outs

    @cached_property
    def taps(self) -> int:
        return math.prod(axis.window for axis in self.axes)

    @property
    def bands(self) -> int:
        """The parts of a filter that go to separate threads."""
        size = math.prod(self.layer.problem.w.shape[1:])
        return size // (self.terms * self.taps) if self.layer.sums_filter else 1

    @property
    def terms(self) -> int:
        """How many of a group's source channels one pass reads."""
        count = self.layer.group_ins
        if self.outs > self.layer.group_outs:  # several groups' channels must be adjacent
            return count
        return next(part for part in (4, 3, 2, 1) if count % part == 0)

    @property
    def threads(self) -> int:
        """How many there are if each takes one tile."""
        return self.count * self.lane_count * self.bands

    @property
    def ins(self) -> int:
        return ceil_div(self.outs, self.layer.group_outs) * self.terms

    @property
    def weights(self) -> int:
        """Those of one pass."""
        return self.outs * self.terms * self.taps

    @property
    def results(self) -> int:
        return self.outs * self.rows * self.columns * math.prod(axis.cell for axis in self.axes)

    @property
    def sums(self) -> int:
        return self.weights if self.layer.sums_filter else self.results

    @property
    def products(self) -> int:
        return self.weights * self.rows * self.columns

    @property
    def source_rows(self) -> int:
        return self.axes[0].count_in(1) * self.axes[1].count_in(self.rows)

    @property
    def source_columns(self) -> int:
        return self.axes[2].count_in(self.columns)

    @cached_property
    def source_vector(self) -> tuple[int, int]:
        axis = self.axes[2]
        step = self.columns * (1 if axis.is_backward else axis.stride)
        return self.layer.vector(self.layer.source, self.ins, step if axis.dilation == 1 else 1)

    @cached_property
    def result_vector(self) -> tuple[int, int]:
        layer, axis = self.layer, self.axes[2]
        columns = self.columns * axis.cell if axis.dilation == 1 else 1
        return min(layer.vector(spec, self.outs, columns) for spec in (layer.result, layer.side))

    @property
    def row_registers(self) -> int:
        """What one source row takes, as it is loaded."""
        length = math.prod(self.source_vector)
        words = ceil_div(length * self.layer.source.dtype.itemsize, 4)
        return ceil_div(self.source_columns * self.ins, length) * words

    @property
    def unrolls(self) -> bool:
        """Unrolling keeps weights for later rows, which a large tile has no room for."""
        return self.layer.sums_filter or self.products <= _MAX_UNROLLED

    @property
    def rows_ahead(self) -> int:
        """The less arithmetic there is to hide a load behind, the earlier it must start."""
        registers = 48 if self.products <= _MAX_UNROLLED // 2 else 26
        return max(1, min(self.source_rows, registers // self.row_registers)) if self.unrolls else 1

    @property
    def registers(self) -> int:
        """An estimate of the least that a thread needs."""
        values = self.sums + self.source_columns * self.ins
        if self.layer.sums_filter:
            values += self.results
        return values * self.layer.sum_type.itemsize // 4 + self.row_registers + 24

    @property
    def resident_blocks(self) -> int:
        """How many full blocks the compiler must leave registers for, in a multiprocessor."""
        spare = self.weights // 2 if self.layer.sums_filter and self.rows > 1 else 0
        return 2 if self.registers + spare <= REGISTERS // 2 else 1

    @property
    def max_lanes(self) -> int:
        """How many lanes' filters a block can stage."""
        if self.layer.sums_filter:
            return WARP
        weights = self.outs * self.layer.group_ins * self.taps
        return min(WARP, _STAGED_BYTES // (weights * self.layer.sum_type.itemsize))

    @property
    def is_feasible(self) -> bool:
        is_small = max(self.sums, self.source_columns * self.ins) <= _MAX_SUMS
        return is_small and self.max_lanes > 0 and self.threads < 2**30


@attrs.frozen
class Tiling:
    """A tile, and the blocks that run it. Only the tile is compiled in."""

    tile: Tile
    lanes: int
    workers: int
    shares: int  # the blocks that divide a lane's tiles among them

    @property
    def lane_blocks(self) -> int:
        return ceil_div(self.tile.lane_count, self.lanes)

    @property
    def blocks(self) -> int:
        return self.lane_blocks * self.tile.bands * self.shares
