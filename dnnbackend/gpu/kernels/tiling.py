"""Decides how the blocks and threads of reduction.cu share the work."""

from collections.abc import Sequence

import attrs

from dnnbackend.gpu.kernels.axes import Axis, in_vectors, item_count, power_of_two, widest_vector
from dnnbackend.gpu.kernels.source import THREADS, VECTOR_BYTES
from dnnbackend.runtime.spec import TensorSpec

_BLOCKS_WANTED = 264  # two for each multiprocessor of a large GPU
_BUSY_BLOCKS = 96  # this many can use most of the memory's bandwidth
_THREADS_WANTED = 1 << 16  # with fewer, a thread takes a smaller batch
_FEW_THREADS, _MANY_THREADS = THREADS // 2, THREADS * 2  # in a block
_FEW_OWNED = 4  # results for each thread, whose sums take registers and shared memory
_BATCH_BYTES = 64  # what a thread loads at once from each operand
_USUAL_UNROLL, _MOST_UNROLL = 4, 8
_SECTOR_BYTES, _LINE_BYTES = 32, 128  # the least that memory delivers, and a cache's line
# In the time that a second launch costs, a block gets through so many bytes, or separate lines.
_LAUNCH_BYTES, _LAUNCH_LINES = 96 << 10, 1024


@attrs.frozen
class Tiling:
    """The names are those of reduction.cu. `summed` is counted in vectors."""

    kept: Sequence[Axis]
    summed: Sequence[Axis]
    columns_adjoin: bool
    lanes: int
    columns: int
    rows: int
    unroll: int
    splits: int = 1

    @property
    def tiles(self) -> int:
        width = self.columns * (self.lanes if self.columns_adjoin else 1)
        return -(-item_count(self.kept) // width)

    @property
    def batches(self) -> int:
        return -(-item_count(self.summed) // (self.rows * self.unroll))

    def split(self, most: int) -> "Tiling":
        """Shares each tile evenly among at most so many blocks."""
        each = -(-self.batches // max(most, 1))
        return attrs.evolve(self, splits=-(-self.batches // each))


@attrs.frozen
class _Work:
    """What to tile. `specs` are the operands with the full shape, and `reads` of them inputs."""

    kept: Sequence[Axis]
    summed: Sequence[Axis]
    specs: Sequence[TensorSpec]
    reads: int

    @property
    def itemsize(self) -> int:
        return max(spec.dtype.itemsize for spec in self.specs)

    @property
    def columns_adjoin(self) -> bool:
        """Adjacent threads move along the innermost axis, so that their loads coalesce."""
        results, depth = item_count(self.kept), item_count(self.summed)
        return results > 1 and (depth == 1 or abs(self.kept[0][1][0]) < abs(self.summed[0][1][0]))

    def tiling(self, row_bytes: int, threads: int, most_lanes: int = VECTOR_BYTES) -> Tiling:
        """Blocks that read at least `row_bytes` in a row, and have at most `threads`."""
        kept, summed, adjoin = self.kept, self.summed, self.columns_adjoin
        across, depth = item_count(kept), item_count(summed)
        limit, specs = min(VECTOR_BYTES // self.itemsize, most_lanes), dict(enumerate(self.specs))
        if adjoin:
            lanes = widest_vector(min(limit, power_of_two(depth)), [*kept, *summed], specs)
            across //= lanes
        else:
            lanes = widest_vector(limit, [*summed, *kept], specs)
            summed, depth = in_vectors(summed, lanes), depth // lanes
        vector_bytes = lanes * self.itemsize
        affordable = max(power_of_two(-(-across * depth // _THREADS_WANTED)), _USUAL_UNROLL)
        batch_bytes = _BATCH_BYTES // (2 if self.reads > 2 else 1)  # registers are limited
        unroll = min(batch_bytes // vector_bytes, _MOST_UNROLL, affordable)
        adjacent = min(max(row_bytes // vector_bytes, 1), power_of_two(across if adjoin else depth))
        least_rows, least_columns = (lanes, adjacent) if adjoin else (adjacent, 1)
        rows = max(min(power_of_two(-(-depth // unroll)), threads // least_columns), least_rows)
        columns = max(min(min(threads, THREADS) // rows, power_of_two(across)), least_columns)
        unroll = min(unroll, power_of_two(-(-depth // rows)))
        return Tiling(kept, summed, adjoin, lanes, columns, rows, unroll)

    def across_results(self) -> Tiling:
        """For sums of strided elements, such as a channel's in channels-last data."""
        if item_count(self.summed) <= _LAUNCH_LINES:
            whole = self.tiling(_SECTOR_BYTES, _MANY_THREADS, _FEW_OWNED)
            is_busy = whole.tiles >= _BUSY_BLOCKS
            return whole if is_busy else self.tiling(VECTOR_BYTES, _MANY_THREADS, _FEW_OWNED)
        # Each of a tile's blocks reads all their partial sums, so only a tile with few is wide.
        is_wide = item_count(self.kept) * self.itemsize >= 4 * _LINE_BYTES
        row_bytes = _LINE_BYTES if is_wide else _LINE_BYTES // 2
        if self.reads == 1:
            shared = self.tiling(row_bytes, _MANY_THREADS, _FEW_OWNED)
        else:  # two such large blocks would not fit a multiprocessor's registers
            shared = self.tiling(row_bytes, THREADS)
        return shared.split(_BLOCKS_WANTED // shared.tiles)

    def along_sums(self) -> Tiling:
        """For sums of adjacent elements."""
        # Large blocks keep fewer tiles in progress, so a second pass finds them in the cache.
        needs_cache = len(self.specs) > self.reads
        is_small = item_count(self.kept) > _BLOCKS_WANTED and not needs_cache
        whole = self.tiling(_SECTOR_BYTES, THREADS if is_small else _MANY_THREADS)
        tile_bytes = whole.columns * item_count(self.summed) * self.itemsize * self.reads
        if whole.tiles >= _BUSY_BLOCKS or tile_bytes <= _LAUNCH_BYTES:
            return whole
        return whole.split(_BLOCKS_WANTED // whole.tiles)


def choose_tiling(
    kept: Sequence[Axis],
    summed: Sequence[Axis],
    specs: Sequence[TensorSpec],
    reads: int,
    has_sums: bool,
) -> Tiling:
    work = _Work(kept, summed, specs, reads)
    if has_sums:
        return work.across_results() if work.columns_adjoin else work.along_sums()
    free = work.tiling(_LINE_BYTES, _FEW_THREADS)
    return free.split(free.batches)
