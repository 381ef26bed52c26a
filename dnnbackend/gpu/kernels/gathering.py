"""Decides how the threads of resampling.cu share the work."""

import math
from collections.abc import Sequence

import attrs

from dnnbackend.gpu.kernels.axes import power_of_two, vector_width
from dnnbackend.gpu.kernels.source import THREADS, VECTOR_BYTES, WARP
from dnnbackend.runtime.spec import Layout, TensorSpec

MOST_UNROLLED = 8  # the longest run, and the most lanes, rows or columns
_THREADS_WANTED = 1 << 16  # with fewer, each takes less work
_MOST_SUMS = 32  # for a thread, as each takes a register
_MOST_LOADS, _BATCH_BYTES = 48, 128  # likewise, for the loads that it has in flight
_WIDEST_RUN = 6  # columns of the source; each costs arithmetic for every position of the run
_FEW_COLUMNS, _FEW_TAPS = 4, 16  # less than this for each thread is not worth a team
_TEAM_LANES = 4  # each goes through shared memory
_SEGMENT_BYTES = 64  # what adjacent threads should load together
_LARGE, _SPARSE = 1 << 21, 12  # elements in all, and for each window
_WIDE_STORE = 4  # elements
_COLOURS = 3  # so many channels fit no vector, but a run of whole pixels does


@attrs.frozen
class Band:
    """Position `t` meets each `s` of the other tensor with `|start + t*step - s*unit| < reach`."""

    start: int
    step: int
    unit: int
    reach: int
    count: int  # of the positions t
    size: int  # of the positions s

    def reversed(self) -> "Band":
        return Band(-self.start, self.unit, self.step, self.reach, self.size, self.count)

    def width(self, run: int = 1) -> int:
        """The most positions that a run of neighbours meets, where runs tile the axis."""
        spacing = math.gcd(self.unit, run * self.step)  # of the phases at which runs start
        latest = self.unit - spacing + (self.start - self.reach) % spacing
        length = 2 * self.reach + (run - 1) * self.step
        return min((latest + length - 1) // self.unit, self.size)


def _even_part(count: int, most: int) -> int:
    """The size of the fewest equal parts, each of at most `most`, that cover `count`."""
    return -(-count // -(-count // max(min(most, MOST_UNROLLED), 1)))


@attrs.frozen
class Gathering:
    """The names are those of resampling.cu. Indices come second among the sources or results.

    `bands` lead from the results to the sources, along the depth, the rows and the columns.
    """

    sources: Sequence[TensorSpec]
    results: Sequence[TensorSpec]
    bands: Sequence[Band]
    lanes: int = 1
    run: int = 1
    team_rows: int = 1
    team_columns: int = 1
    sparse: bool = False

    @property
    def _larger(self) -> TensorSpec:
        return max(self.results[0], self.sources[0], key=lambda spec: spec.size)

    @property
    def _vector(self) -> int:
        return VECTOR_BYTES // self._larger.dtype.itemsize

    @property
    def channels_last(self) -> bool:
        return self._larger.layout == Layout.CHANNELS_LAST

    @property
    def team(self) -> int:
        return self.team_rows * self.team_columns

    @property
    def counts(self) -> list[int]:
        """The number of tasks along each of the five axes."""
        if self.sparse:
            return [*self._larger.shape[:2], *(band.size for band in self.bands)]
        (batch, channels), (depth, down, along) = self._larger.shape[:2], self.bands
        groups, runs = -(-channels // self.lanes), -(-along.count // self.run)
        return [batch, groups, depth.count, down.count, runs]

    @property
    def threads(self) -> int:
        return math.prod(self.counts) * self.team

    @property
    def share(self) -> tuple[int, int, int]:
        """The most layers, rows and columns that one thread visits."""
        depth, down, along = self.bands
        rows, columns = down.width(), along.width(self.run)
        return depth.width(), -(-rows // self.team_rows), -(-columns // self.team_columns)

    @property
    def batch(self) -> tuple[int, int]:
        """The rows and columns that it loads at once."""
        room = _BATCH_BYTES // (self.lanes * sum(spec.dtype.itemsize for spec in self.sources))
        if not self.vector_loads:
            room = min(room, _MOST_LOADS // (self.lanes * len(self.sources)))
        columns = _even_part(self.share[2], room)
        return _even_part(self.share[1], room // columns), columns

    @property
    def vector_loads(self) -> bool:
        return self.channels_last and vector_width(self.sources, 1, self._vector) % self.lanes == 0

    @property
    def _has_dense_pixels(self) -> bool:
        return all(spec.aligned and spec.is_packed(Layout.CHANNELS_LAST) for spec in self.results)

    @property
    def store_width(self) -> int:
        if not self.channels_last:
            return self.run
        if self._has_dense_pixels and self.lanes == self.results[0].shape[1]:
            return math.gcd(self._vector, self.run * self.lanes)
        return vector_width(self.results, 1, math.gcd(self._vector, self.lanes))

    def shared(self, in_runs: bool) -> "Gathering":
        """The largest tasks that keep a GPU busy. Larger ones share more index arithmetic."""
        choice = self._coarsest(in_runs)
        while choice.threads < _THREADS_WANTED and (finer := choice._finer()):
            choice = finer
        return choice

    def sparse_if_quicker(self) -> "Gathering":
        """For max pooling's gradient. Filling always stores whole vectors, but costs a launch."""
        [result], windows = self.results, self.sources[0].size
        is_slow = self.store_width < min(self._vector, _WIDE_STORE) and result.size >= _LARGE
        if is_slow and result.size >= _SPARSE * windows:
            return Gathering(self.sources, self.results, self.bands, sparse=True)
        return self

    def _coarsest(self, in_runs: bool) -> "Gathering":
        (_, down, along), channels = self.bands, self._larger.shape[1]
        if self.channels_last:
            vector = vector_width([self._larger], 1, self._vector)
            lanes = channels if channels == _COLOURS else vector
            longest = min(_MOST_SUMS // lanes, self._vector)
            if lanes == channels:  # then a run's stores are scattered, unless they are vectors
                longest = math.gcd(longest, along.count) if self._has_dense_pixels else 1
            return attrs.evolve(self, lanes=lanes, run=self._run(longest) if in_runs else 1)
        # Neighbouring threads must share a wide box, for their loads to coalesce.
        team = min(power_of_two(-(-along.width() // _FEW_COLUMNS)), WARP)
        longest = vector_width(self.results, -1, self._vector)
        run = self._run(longest) if in_runs and team == 1 else 1
        loads = min(along.width(run), _WIDEST_RUN) * min(down.width(), 2)
        sums = _MOST_SUMS // run if team == 1 else _TEAM_LANES
        lanes = _even_part(channels, min(sums, _MOST_LOADS // loads))
        return attrs.evolve(self, lanes=lanes, run=run, team_columns=team)

    def _run(self, longest: int) -> int:
        """A run pays only where its positions share their sources."""
        run, along = longest, self.bands[2]
        while run > 1 and (along.width(run) > min(_WIDEST_RUN, run + 1) or run > along.count):
            run //= 2
        return run

    def _finer(self) -> "Gathering | None":
        _, rows, columns = self.share
        adjacent = min(_SEGMENT_BYTES // (self.lanes * self._larger.dtype.itemsize), self.counts[1])
        largest = THREADS // power_of_two(adjacent) if self.channels_last else THREADS
        if self.run == 1 and rows * columns > _FEW_TAPS and self.team < largest:
            if rows >= columns:
                return attrs.evolve(self, team_rows=2 * self.team_rows)
            return attrs.evolve(self, team_columns=2 * self.team_columns)
        if self.lanes > 1 and not self.channels_last:
            return attrs.evolve(self, lanes=self.lanes // 2)
        return attrs.evolve(self, run=self.run // 2) if self.run > 1 else None
