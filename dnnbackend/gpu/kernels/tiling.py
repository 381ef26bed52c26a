"""Decides how the blocks and threads of reduction.cu share the work."""

from collections.abc import Sequence

import attrs

from dnnbackend.gpu.kernels.axes import Axis, in_vectors, item_count, power_of_two, widest_vector
from dnnbackend.gpu.kernels.source import THREADS, VECTOR_BYTES
from dnnbackend.runtime.spec import TensorSpec

_BLOCKS_WANTED = 256  # about two for each multiprocessor
_THREADS_WANTED = 1 << 16  # with fewer, a thread takes fewer elements
_MOST_THREADS = 512
_MOST_OWNED = 4  # results for each thread, whose sums take registers and shared memory
_BATCH_BYTES = 64  # what a thread loads at once
_MOST_UNROLL = 8
_SECTOR_BYTES = 32  # the least that memory delivers
_ROW_BYTES = 64  # what it delivers at full speed
_LINE_BYTES = 128
_LAUNCH_BYTES = 96 << 10  # a block gets through this much in the time that a launch costs
_BUSY_BLOCKS = 96  # this many can use most of the memory's bandwidth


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


def choose_tiling(
    kept: Sequence[Axis],
    summed: Sequence[Axis],
    specs: Sequence[TensorSpec],
    reads: int,
    sums: bool,
) -> Tiling:
    """`specs` are the operands with the full shape, of which the first `reads` are inputs."""
    results, depth = item_count(kept), item_count(summed)
    itemsize = max(spec.dtype.itemsize for spec in specs)
    # Coalesce loads: adjacent threads move along the innermost axis, whether kept or summed.
    adjoin = results > 1 and (depth == 1 or abs(kept[0][1][0]) < abs(summed[0][1][0]))
    limit, operands = VECTOR_BYTES // itemsize, dict(enumerate(specs))
    if adjoin:
        limit = min(limit, _MOST_OWNED if sums else limit, power_of_two(depth))
        lanes = widest_vector(limit, [*kept, *summed], operands)
        across = results // lanes
    else:
        lanes = widest_vector(limit, [*summed, *kept], operands)
        summed, depth, across = in_vectors(summed, lanes), depth // lanes, results
    vector_bytes = lanes * itemsize
    most_unroll = min(power_of_two(-(-_BATCH_BYTES // (vector_bytes * reads))), _MOST_UNROLL)
    most_unroll = min(most_unroll, power_of_two(-(-across * depth // _THREADS_WANTED)))

    def tiling(row_bytes: int, threads: int) -> Tiling:
        """Blocks that read at least `row_bytes` in a row, and have at most `threads`."""
        adjacent = min(max(row_bytes // vector_bytes, 1), power_of_two(across if adjoin else depth))
        least_rows, least_columns = (lanes, adjacent) if adjoin else (adjacent, 1)
        rows = power_of_two(-(-depth // most_unroll))
        rows = max(min(rows, threads // least_columns), least_rows)
        columns = max(min(THREADS // rows, power_of_two(across)), least_columns)
        unroll = min(most_unroll, power_of_two(-(-depth // rows)))
        return Tiling(kept, summed, adjoin, lanes, columns, rows, unroll)

    if not sums:
        free = tiling(_LINE_BYTES, THREADS)
        return free.split(free.batches)
    wide = tiling(_ROW_BYTES if adjoin else _SECTOR_BYTES, _MOST_THREADS)
    if wide.tiles >= _BUSY_BLOCKS or wide.batches == 1:
        return wide
    narrow = tiling(_SECTOR_BYTES, _MOST_THREADS)
    tile_bytes = narrow.columns * depth * vector_bytes * reads
    if narrow.tiles >= _BUSY_BLOCKS or tile_bytes <= _LAUNCH_BYTES:
        return narrow
    return wide.split(_BLOCKS_WANTED // wide.tiles)
