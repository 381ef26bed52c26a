"""Decides how the blocks and threads of a reduction share the work. See strand.cu."""

from collections.abc import Sequence

import attrs

from dnnbackend.gpu.kernels.axes import Axis, in_vectors, item_count, power_of_two, widest_vector
from dnnbackend.gpu.kernels.source import THREADS, VECTOR_BYTES, WARP
from dnnbackend.runtime.spec import TensorSpec

_MULTIPROCESSORS = 132  # of a large GPU
_BLOCKS_WANTED = 2 * _MULTIPROCESSORS
_BUSY_BLOCKS = 96  # this many can use most of the memory's bandwidth
_THREADS_WANTED = 1 << 16  # with fewer, a thread takes a smaller batch
_FEW_THREADS, _MANY_THREADS = THREADS // 2, THREADS * 2  # in a block
_FEW_OWNED = 4  # results for each thread, whose sums take registers and shared memory
_BATCH_BYTES = 64  # what a thread loads at once from each operand
_USUAL_UNROLL, _MOST_UNROLL = 4, 8
_SECTOR_BYTES, _LINE_BYTES = 32, 128  # the least that memory delivers, and a cache's line
# In the time that a second launch costs, a block gets through so many bytes, or separate lines.
_LAUNCH_BYTES, _LAUNCH_LINES = 96 << 10, 1024
_BLOCK_BYTES = 4096  # what memory delivers in the time that the GPU takes to start a block
_LEAST_RAGGED = 16  # vectors in a row, for the two at its ends to matter little
_MOST_HELD = 32  # elements in a thread's registers
_FEW_TALLIED = 8  # results for a multiprocessor, beside which a second block's part is large
_TINY = 4096  # with so few elements, no tiling is faster than another


@attrs.frozen
class Tiling:
    """The names are those of strand.cu. `summed` is counted in vectors.

    `is_held` selects held.cu. `is_generic` says that the kernel should serve other sizes too.
    """

    kept: Sequence[Axis]
    summed: Sequence[Axis]
    columns_adjoin: bool
    lanes: int
    columns: int
    rows: int
    unroll: int
    splits: int = 1
    is_ragged: bool = False
    is_held: bool = False
    is_generic: bool = False
    loads_ahead: bool = False

    @property
    def threads(self) -> int:
        return self.columns * self.rows

    @property
    def tiles(self) -> int:
        width = self.columns * (self.lanes if self.columns_adjoin else 1)
        return -(-item_count(self.kept) // width)

    @property
    def batches(self) -> int:
        return -(-item_count(self.summed) // (self.rows * self.unroll))

    @property
    def tallying_blocks(self) -> int:
        """No more than run at once, since each leaves a part for another launch to sum."""
        has_few_results = item_count(self.kept) <= _MULTIPROCESSORS * _FEW_TALLIED
        each = 1 if has_few_results else _MANY_THREADS // self.threads
        rounds = -(-self.tiles // (_MULTIPROCESSORS * each))
        return -(-self.tiles // rounds)

    @property
    def is_contiguous(self) -> bool:
        is_a_run = len(self.summed) == 1 and set(self.summed[0][1]) == {self.lanes}
        return is_a_run and not (self.columns_adjoin or self.is_generic)

    def repeats(self, operand: int) -> bool:
        """Whether one element of an operand serves a whole vector."""
        _, steps = (self.kept if self.columns_adjoin else self.summed)[0]
        return self.lanes > 1 and not steps[operand]

    def split(self, most: int) -> "Tiling":
        """Shares each tile evenly among at most so many blocks."""
        each = -(-self.batches // max(most, 1))
        return attrs.evolve(self, splits=-(-self.batches // each))


@attrs.frozen
class Work:
    """What to tile. The axes have the strides of `specs`, the operands that vary within a sum.

    Attributes:
        reads: How many of those are inputs with the full shape.
        totals: How many values are kept for each result.
        spreads: Whether any operand is an output.
        tallies: Whether any is summed over the results.
    """

    kept: Sequence[Axis]
    summed: Sequence[Axis]
    specs: Sequence[TensorSpec]
    reads: int
    totals: int
    spreads: bool
    tallies: bool

    @property
    def itemsize(self) -> int:
        return self.specs[0].dtype.itemsize

    @property
    def columns_adjoin(self) -> bool:
        """Adjacent threads move along the innermost axis, so that their loads coalesce."""
        results, depth = item_count(self.kept), item_count(self.summed)
        return results > 1 and (depth == 1 or abs(self.kept[0][1][0]) < abs(self.summed[0][1][0]))

    def _may_be_ragged(self, lanes: int) -> bool:
        """Whether the rows are long runs, and each is misaligned alike in every operand."""
        (length, steps), *outer = self.summed
        is_long_run = not outer and set(steps) == {1} and length >= _LEAST_RAGGED * lanes
        are_alike = all(len({step % lanes for step in steps}) == 1 for _, steps in self.kept)
        is_aligned = all(spec.aligned for spec in self.specs)
        return is_long_run and are_alike and is_aligned and not self.tallies

    def _one_thread(self, most_lanes: int = VECTOR_BYTES) -> Tiling:
        """A block of one thread, with the widest vectors that the operands allow."""
        kept, summed, adjoin = self.kept, self.summed, self.columns_adjoin
        limit = min(VECTOR_BYTES // self.itemsize, most_lanes)
        axes = [*kept, *summed] if adjoin else [*summed, *kept]
        moving = {at: spec for at, spec in enumerate(self.specs) if axes[0][1][at]}
        if adjoin:
            lanes = widest_vector(min(limit, power_of_two(item_count(summed))), axes, moving)
            return Tiling(kept, summed, adjoin, lanes, 1, 1, 1)
        lanes = widest_vector(limit, axes, moving)
        is_ragged = lanes < limit // 2 and self._may_be_ragged(limit)
        lanes = limit if is_ragged else lanes
        return Tiling(kept, in_vectors(summed, lanes), adjoin, lanes, 1, 1, 1, is_ragged=is_ragged)

    def _tiling(self, row_bytes: int, threads: int, most_lanes: int = VECTOR_BYTES) -> Tiling:
        """Blocks that read at least `row_bytes` in a row, and have at most `threads`."""
        one = self._one_thread(most_lanes)
        adjoin, lanes, across, depth = one.columns_adjoin, one.lanes, one.tiles, one.batches
        vector_bytes = lanes * self.itemsize
        affordable = max(power_of_two(-(-across * depth // _THREADS_WANTED)), _USUAL_UNROLL)
        batch_bytes = _BATCH_BYTES // (2 if self.reads > 2 else 1)  # registers are limited
        unroll = min(batch_bytes // vector_bytes, _MOST_UNROLL, affordable)
        adjacent = min(max(row_bytes // vector_bytes, 1), power_of_two(across if adjoin else depth))
        least_rows, least_columns = (lanes, adjacent) if adjoin else (adjacent, 1)
        least_rows = 2 * lanes if one.is_ragged else least_rows  # a thread for each loose element
        rows = max(min(power_of_two(-(-depth // unroll)), threads // least_columns), least_rows)
        columns = max(min(min(threads, THREADS) // rows, power_of_two(across)), least_columns)
        unroll = min(unroll, power_of_two(-(-depth // rows)))
        return attrs.evolve(one, columns=columns, rows=rows, unroll=unroll)

    def _across_results(self) -> Tiling:
        """For sums of strided elements, such as a channel's in channels-last data."""
        owned = _FEW_OWNED // power_of_two(-(-self.totals // 2))  # so shared memory has room
        if item_count(self.summed) <= _LAUNCH_LINES:
            wide = self._tiling(_LINE_BYTES, THREADS, owned)
            if wide.tiles >= _BLOCKS_WANTED:
                return wide
            whole = self._tiling(_SECTOR_BYTES, _MANY_THREADS, owned)
            is_busy = whole.tiles >= _BUSY_BLOCKS
            return whole if is_busy else self._tiling(VECTOR_BYTES, _MANY_THREADS, owned)
        # Each of a tile's blocks reads all their partial sums, so only a tile with few is wide.
        is_wide = item_count(self.kept) * self.itemsize >= 4 * _LINE_BYTES
        row_bytes = _LINE_BYTES if is_wide else _LINE_BYTES // 2
        if self.reads == 1:
            shared = self._tiling(row_bytes, _MANY_THREADS, owned)
        else:  # two such large blocks would not fit a multiprocessor's registers
            shared = self._tiling(row_bytes, THREADS)
        return shared.split(_BLOCKS_WANTED // shared.tiles)

    def _along_sums(self) -> Tiling:
        """For sums of adjacent elements."""
        # Large blocks keep fewer tiles in progress, so a second pass finds them in the cache.
        is_small = item_count(self.kept) > _BLOCKS_WANTED and not self.spreads
        whole = self._tiling(_SECTOR_BYTES, THREADS if is_small else _MANY_THREADS)
        tile_bytes = whole.columns * item_count(self.summed) * self.itemsize * self.reads
        if whole.tiles >= _BUSY_BLOCKS or tile_bytes <= _LAUNCH_BYTES:
            return whole
        return whole.split(_BLOCKS_WANTED // whole.tiles)

    def streamed(self) -> Tiling:
        """For reduction.cu, which takes any sizes."""
        return self._across_results() if self.columns_adjoin else self._along_sums()

    def without_sums(self) -> Tiling:
        free = self._tiling(_LINE_BYTES, _FEW_THREADS)
        return free.split(free.batches)

    def _filled(self, tiling: Tiling) -> Tiling:
        """With enough columns that starting its blocks is not what takes the time."""
        thread_bytes = tiling.unroll * tiling.lanes * self.itemsize
        is_large = tiling.tiles * tiling.threads > _THREADS_WANTED * _USUAL_UNROLL
        wanted = power_of_two(_BLOCK_BYTES // thread_bytes) if is_large else 0
        threads = min(max(wanted, _FEW_THREADS), _MANY_THREADS)
        return attrs.evolve(tiling, columns=max(threads // tiling.rows, tiling.columns))

    def _held_across(self) -> Tiling | None:
        one = self._one_thread(_FEW_OWNED)
        depth, vector_bytes = one.batches, one.lanes * self.itemsize
        unroll = min(_MOST_HELD // one.lanes // self.reads, 2 * _MOST_UNROLL)
        rows = min(power_of_two(-(-depth // unroll)), WARP)
        columns = min(_LINE_BYTES // vector_bytes, THREADS // rows)
        tiling = attrs.evolve(one, columns=columns, rows=rows, unroll=-(-depth // rows))
        # With few tiles, a deep one is done sooner by the narrow tiles of reduction.cu.
        is_fast = tiling.tiles >= _BUSY_BLOCKS or rows <= _MOST_UNROLL
        return self._filled(tiling) if is_fast and not self.tallies else None

    def _held_along(self) -> Tiling:
        one = self._one_thread()
        vectors, vector_bytes = one.batches, one.lanes * self.itemsize
        affordable = -(-one.tiles * vectors // _THREADS_WANTED)
        unroll = min(_BATCH_BYTES // self.reads // vector_bytes, _MOST_UNROLL, affordable)
        # Neighbours that share a row coalesce their accesses, but have more to exchange.
        adjacent = min(2 * _SECTOR_BYTES // vector_bytes, vectors, WARP // 4)
        adjacent = max(adjacent, min(-(-vectors // _USUAL_UNROLL), WARP // 2))
        least = 2 * one.lanes if one.is_ragged else 1  # a thread for each loose element
        rows = min(max(-(-vectors // max(unroll, 1)), adjacent, least), _MANY_THREADS)
        rows = power_of_two(rows) if rows < WARP else -(-rows // WARP) * WARP
        tiling = attrs.evolve(one, rows=rows, unroll=-(-vectors // rows))
        if not self.tallies:
            return self._filled(tiling)
        # Tallies take so many registers that too few blocks fit to hide the wait for memory.
        has_room = tiling.unroll * vector_bytes < _BATCH_BYTES
        return attrs.evolve(tiling, columns=max(THREADS // rows, 1), loads_ahead=has_room)

    def held(self) -> Tiling | None:
        """For held.cu, if the registers have room for a result's elements."""
        results, depth = item_count(self.kept), item_count(self.summed)
        if depth <= WARP * _USUAL_UNROLL and results * max(depth, _MOST_UNROLL) <= _TINY:
            block = _FEW_THREADS // WARP, WARP, _USUAL_UNROLL
            return Tiling(self.kept, self.summed, False, 1, *block, is_held=True, is_generic=True)
        tiling = self._held_across() if self.columns_adjoin else self._held_along()
        room = _MOST_HELD // (2 if self.tallies else 1) // (2 if self.itemsize > 4 else 1)
        if not tiling or tiling.unroll > min(room // tiling.lanes, 2 * _MOST_UNROLL):
            return None
        return attrs.evolve(tiling, is_held=True)
