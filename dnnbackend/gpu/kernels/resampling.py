"""Resizing and adaptive pooling by resampling.cu, and how its threads share the work."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.axes import power_of_two, radix_fields
from dnnbackend.gpu.kernels.source import THREADS, VECTOR_BYTES, Kernel, common_macros
from dnnbackend.ops.resampling import FLOAT32_INTEGERS
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.runtime.dtypes import DType, accumulator, float32, float64
from dnnbackend.runtime.spec import Layout, TensorSpec

_THREADS_WANTED = 1 << 16  # with fewer, each takes less work
_MOST_SUMS, _MOST_LANES = 32, 8  # for a thread, as each takes registers
_MOST_LOADS, _BATCH_BYTES = 48, 128  # likewise, for the loads that it has in flight
_WIDEST_RUN = 6  # columns of the source; each costs arithmetic for every position of the run
_FEW_TAPS = 4  # a thread's least share of a box, along one axis
_WARP = 32
_SEGMENT_BYTES = 64  # what adjacent threads should load together
_LONG_SUM = 4096  # a float32 sum of more terms loses too much accuracy
_MOST_BLOCKS = 1 << 22  # in one launch; AMD's GPUs count its threads in 32 bits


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
        """The most positions that a run of neighbours meets, if it starts at a multiple."""
        spacing = math.gcd(self.unit, run * self.step)  # of the phases at which runs start
        latest = self.unit - spacing + (self.start - self.reach) % spacing
        length = 2 * self.reach + (run - 1) * self.step
        return min((latest + length - 1) // self.unit, self.size)

    def fields(self) -> list[int]:
        return [self.start, self.step, self.reach, self.size, *radix_fields(self.unit)]


_UNUSED_AXIS = Band(0, 1, 1, 1, 1, 1)


@attrs.frozen
class Sharing:
    """The names are those of resampling.cu."""

    lanes: int
    run: int
    team_rows: int
    team_columns: int
    rows: int
    columns: int


def _vector_width(specs: Iterable[TensorSpec], axis: int, most: int) -> int:
    """How many elements along an axis, up to `most`, one access can move in each of the specs."""
    for spec in specs:
        steps = [step for size, step in zip(spec.shape, spec.strides, strict=True) if size > 1]
        if not (spec.aligned and spec.shape[axis] > 1 and spec.strides[axis] == 1):
            return 1
        steps.remove(1)
        most = math.gcd(most, spec.shape[axis], *steps)
    return most


def _with_planes_merged(specs: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
    """The batch and the channels as one axis, if every spec allows it."""
    batch, channels = specs[0].shape[:2]
    if any(spec.strides[0] != channels * spec.strides[1] for spec in specs):
        return specs
    return [
        TensorSpec((1, batch * channels, *spec.shape[2:]), spec.dtype, spec.strides, spec.aligned)
        for spec in specs
    ]


@attrs.frozen(kw_only=True)
class Resampling:
    """One launch of resampling.cu.

    Attributes:
        operands: The call's names for the source, the result and any indices.
        specs: Their specs.
        mode: A `Mode` of resampling.cu.
        bands: From `y` to `x`, for each spatial axis. For `ROUNDED` they only guide the sharing.
        steps: For `ROUNDED`, each axis's `nearest_step`.
    """

    operands: Sequence[str]
    specs: Sequence[TensorSpec] = attrs.field(converter=_with_planes_merged)
    mode: str
    backward: bool
    bands: Sequence[Band]
    steps: Sequence[Any] = ()

    @property
    def _dtype(self) -> DType:
        return self.specs[0].dtype

    @property
    def _sources(self) -> Sequence[TensorSpec]:
        return self.specs[::2] if self.backward else self.specs[:1]

    @property
    def _results(self) -> Sequence[TensorSpec]:
        return self.specs[1:2] if self.backward else self.specs[1:]

    @property
    def _channels_last(self) -> bool:
        return max(self.specs[:2], key=lambda spec: spec.size).layout == Layout.CHANNELS_LAST

    @property
    def _gathers(self) -> list[Band]:
        """From the result to the source, for depth, rows and columns."""
        bands = [band.reversed() if self.backward else band for band in self.bands]
        return [_UNUSED_AXIS] * (3 - len(bands)) + bands

    @property
    def _vector(self) -> int:
        return VECTOR_BYTES // self._dtype.itemsize

    def _counts(self, lanes: int, run: int) -> list[int]:
        """The number of tasks along each of the five axes."""
        (batch, channels), (depth, rows, columns) = self.specs[0].shape[:2], self._gathers
        return [batch, -(-channels // lanes), depth.count, rows.count, -(-columns.count // run)]

    def sharing(self) -> Sharing:
        _, down, along = self._gathers
        height, width = down.width(), along.width()
        # In channels-first data, neighbours must share a wide window for their loads to coalesce.
        team_columns = (
            1 if self._channels_last else min(power_of_two(-(-width // _FEW_TAPS)), _WARP)
        )
        lanes, run = self._task_size(team_columns)
        tasks, team_rows = math.prod(self._counts(lanes, run)), 1
        adjacent = -(-_SEGMENT_BYTES // (lanes * self._dtype.itemsize))
        least_tasks = power_of_two(min(adjacent, self._counts(lanes, run)[1]))
        largest = THREADS // least_tasks if self._channels_last else THREADS
        while (team := team_rows * team_columns) < largest and tasks * team < _THREADS_WANTED:
            rows, columns = -(-height // team_rows), -(-width // team_columns)
            if rows * columns <= _FEW_TAPS or run > 1:
                break
            if rows >= columns or (rows > 1 and not self._channels_last):
                team_rows *= 2
            else:
                team_columns *= 2
        return self.batched(lanes, run, team_rows, team_columns)

    def batched(self, lanes: int, run: int, team_rows: int, team_columns: int) -> Sharing:
        _, down, along = self._gathers
        loaded = sum(spec.dtype.itemsize for spec in self._sources) * lanes
        room = max(_BATCH_BYTES // loaded, 1)
        if not self._has_vector_loads(lanes):
            room = min(room, _MOST_LOADS // (lanes * len(self._sources)))
        columns = _even_part(-(-along.width(run) // team_columns), min(room, _MOST_LANES))
        rows = _even_part(-(-down.width() // team_rows), min(room // columns, _MOST_LANES))
        return Sharing(lanes, run, team_rows, team_columns, rows, columns)

    def _task_size(self, team: int) -> tuple[int, int]:
        """The lanes and the run. Larger tasks share more index arithmetic, but are fewer."""
        channels, (_, down, along) = self.specs[0].shape[1], self._gathers
        run = (
            self._vector if self._channels_last else _vector_width(self._results, -1, self._vector)
        )
        if team > 1 or (self.mode == "MAX" and not self.backward):
            run = 1
        while run > 1 and (along.width(run) > min(_WIDEST_RUN, run + 1) or run > along.count):
            run //= 2

        def is_busy(lanes: int, run: int) -> bool:
            return math.prod(self._counts(lanes, run)) * team >= _THREADS_WANTED

        if self._channels_last:
            lanes = channels if channels == 3 else _vector_width(self.specs, 1, self._vector)
            while run > 1 and (run * lanes > _MOST_SUMS or not is_busy(lanes, run)):
                run //= 2
            return lanes, run
        taps = min(along.width(run), _WIDEST_RUN) * min(down.width(), 2)
        lanes = max(min(_MOST_SUMS // run, _MOST_LOADS // taps, _MOST_LANES), 1)
        lanes = power_of_two(lanes + 1) // 2
        while lanes > 1 and not is_busy(lanes, run) and down.width() <= 2 * _FEW_TAPS:
            lanes //= 2
        while run > 2 and not is_busy(lanes, run):
            run //= 2
        return _even_part(channels, lanes), run

    def _has_vector_loads(self, lanes: int) -> bool:
        return self._channels_last and _vector_width(self._sources, 1, self._vector) % lanes == 0

    def _store_width(self, lanes: int, run: int) -> int:
        if not self._channels_last:
            return _vector_width(self._results, -1, run)
        [result, *_] = self._results
        if lanes == result.shape[1] and result.is_plain and result.layout == Layout.CHANNELS_LAST:
            whole_runs = result.shape[-1] % run == 0 and len(self._results) == 1
            if whole_runs:  # then a run is one stretch of memory
                return math.gcd(self._vector, run * lanes)
        return _vector_width(self._results, 1, math.gcd(self._vector, lanes))

    def prepare(self, device: GpuDevice, sharing: Sharing | None = None) -> Launch:
        sharing = sharing or self.sharing()
        lanes, run, team = sharing.lanes, sharing.run, sharing.team_rows * sharing.team_columns
        counts = self._counts(lanes, run)
        fields = [math.prod(counts), self.specs[0].shape[1]]
        fields += [field for count in counts[1:] for field in radix_fields(count)]
        is_long = math.prod(band.width() for band in self._gathers) > _LONG_SUM * team
        is_fine = 2 * _MOST_LANES * max(band.reach for band in self.bands) > FLOAT32_INTEGERS
        needs_digits = self.mode != "MAX" and (is_long or (is_fine and self.mode != "ROUNDED"))
        real = float64 if needs_digits else accumulator(self._dtype)
        step_type = self.steps[0].dtype if self.steps else float32
        unused = 3 - len(self.bands)
        steps = [1.0] * (3 - len(self.steps)) + [float(step) for step in self.steps]
        for band, step in zip([*[_UNUSED_AXIS] * unused, *self.bands], steps, strict=True):
            fields += [*band.fields(), *band.reversed().fields()]
            fields += [
                _bits(step, step_type),
                _bits(1 / step, step_type),
                _bits(1 / band.reach, real),
            ]
        for spec in (*self.specs, self.specs[1])[:3]:
            fields += [*spec.strides[:2], *[0] * unused, *spec.strides[2:]]
        # A run may pass the end of its axis, and a batch that of its box.
        farthest = max((band.count + 2 * _MOST_LANES) * band.step for band in self._gathers)
        farthest += 2 * max(band.reach + band.unit for band in self.bands)
        depth, down, along = self._gathers
        is_known = self.mode != "ROUNDED"
        macros = {
            **common_macros(self.specs, items=0 if self.mode == "ROUNDED" else farthest),
            **{name.upper(): value for name, value in attrs.asdict(sharing).items()},
            "REAL": real,
            "T": self._dtype,
            "STEP": step_type,
            "MODE": self.mode,
            "BACKWARD": self.backward,
            "INDICES": len(self.specs) > 2,
            "SPATIAL": len(self.bands),
            "ONE_LAYER": is_known and depth.width() == 1,
            "FEW_ROWS": is_known and down.width() <= sharing.rows * sharing.team_rows,
            "FEW_COLUMNS": is_known and along.width(run) <= sharing.columns * sharing.team_columns,
            "THREADS": THREADS,
            "CHANNELS_LAST": self._channels_last,
            "VECTOR_LOADS": self._has_vector_loads(lanes),
            "DENSE_ROWS": all(spec.strides[-1] == 1 for spec in self._sources),
            "STORE_WIDTH": self._store_width(lanes, run),
        }
        blocks = -(-math.prod(counts) * team // THREADS)
        kernel = Kernel(device, "resampling", "resample", macros, fields, "4Q", blocks)
        source, result, *indices = self.operands

        def launch(call: Call) -> None:
            given = vars(call)
            reserve = call.indices.pointer if indices else 0
            pointers = given[source].pointer, given[result].pointer, reserve
            for first in range(0, blocks, _MOST_BLOCKS):
                kernel(call.stream, *pointers, first, blocks=min(blocks - first, _MOST_BLOCKS))

        return launch


def _even_part(count: int, most: int) -> int:
    """The size of the fewest equal parts, each of at most `most`, that cover `count`."""
    return -(-count // -(-count // max(most, 1)))


def _bits(value: float, dtype: DType) -> int:
    """An 8-byte field that starts with the value in this type, so that no thread converts it."""
    return int.from_bytes(numpy.array(value, dtype).tobytes(), "little")
