"""Launches resampling.cu, which serves both resizing and adaptive pooling."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.axes import radix_fields
from dnnbackend.gpu.kernels.gathering import MOST_UNROLLED, Band, Gathering
from dnnbackend.gpu.kernels.pointwise import pointwise
from dnnbackend.gpu.kernels.source import LARGEST_GRID, LONG_SUM, THREADS, Kernel, common_macros
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.runtime.dtypes import FLOAT32_INTEGERS, DType, accumulator, float64
from dnnbackend.runtime.spec import TensorSpec

_UNUSED_AXIS = Band(0, 1, 1, 1, 1, 1)


def _with_planes_merged(specs: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
    """The batch and the channels as one axis, if every spec allows it."""
    batch, channels = specs[0].shape[:2]
    if any(spec.strides[0] != channels * spec.strides[1] for spec in specs):
        return specs
    return [
        TensorSpec((1, batch * channels, *spec.shape[2:]), spec.dtype, spec.strides, spec.aligned)
        for spec in specs
    ]


def _bits(value: Any, dtype: DType) -> int:
    """An 8-byte field that starts with the value in this type, so that no thread converts it."""
    return int.from_bytes(numpy.array(value, dtype).tobytes(), "little")


@attrs.frozen(kw_only=True)
class Resampling:
    """One problem, in the terms of resampling.cu.

    Attributes:
        operands: The source, the result and any indices, by their names on the call.
        mode: A `Mode` of resampling.cu.
        bands: From `y` to `x`, for each spatial axis. For `ROUNDED` they are only estimates.
        steps: For `ROUNDED`, each axis's `nearest_step`.
    """

    operands: Mapping[str, TensorSpec]
    mode: str
    bands: Sequence[Band]
    steps: Sequence[numpy.floating[Any]] = (numpy.float32(1),)

    @property
    def _backward(self) -> bool:
        return "dx" in self.operands

    @property
    def _all_bands(self) -> list[Band]:
        return [*[_UNUSED_AXIS] * (3 - len(self.bands)), *self.bands]

    def gathering(self) -> Gathering:
        source, result, *indices = _with_planes_merged(list(self.operands.values()))
        if self._backward:
            bands = [band.reversed() for band in self._all_bands]
            dense = Gathering([source, *indices], [result], bands).shared(in_runs=True)
            return dense.sparse_if_quicker() if indices else dense
        return Gathering([source], [result, *indices], self._all_bands).shared(self.mode != "MAX")

    def _real(self, gathering: Gathering) -> DType:
        is_long = math.prod(gathering.share) > LONG_SUM
        # A run's distances are `Real`, and must be exact.
        is_fine = 2 * MOST_UNROLLED * max(band.reach for band in self.bands) > FLOAT32_INTEGERS
        is_wide = self.mode != "MAX" and (is_long or is_fine)
        return float64 if is_wide else accumulator(gathering.sources[0].dtype)

    def _macros(self, gathering: Gathering) -> dict[str, Any]:
        (layers, height, width), (rows, columns) = gathering.share, gathering.batch
        # A run may pass the end of its axis, and a box that of the source.
        farthest = max((band.count + MOST_UNROLLED) * band.step for band in gathering.bands)
        farthest += 2 * max(band.reach + band.unit for band in self.bands)
        is_exact = self.mode != "ROUNDED"
        return {
            **common_macros(self.operands.values(), items=farthest if is_exact else 0),
            "REAL": self._real(gathering),
            "T": gathering.sources[0].dtype,
            "STEP": self.steps[0].dtype,
            "MODE": self.mode,
            "BACKWARD": self._backward,
            "INDICES": "indices" in self.operands,
            "SPARSE": gathering.sparse,
            "SPATIAL": len(self.bands),
            "THREADS": THREADS,
            "LANES": gathering.lanes,
            "RUN": gathering.run,
            "TEAM_ROWS": gathering.team_rows,
            "TEAM_COLUMNS": gathering.team_columns,
            "ROWS": rows,
            "COLUMNS": columns,
            "ONE_LAYER": is_exact and layers == 1,
            "FEW_ROWS": is_exact and height == rows,
            "FEW_COLUMNS": is_exact and width == columns,
            "CHANNELS_LAST": gathering.channels_last,
            "VECTOR_LOADS": gathering.vector_loads,
            "DENSE_ROWS": all(spec.strides[-1] == 1 for spec in gathering.sources),
            "STORE_WIDTH": gathering.store_width,
        }

    def _fields(self, gathering: Gathering) -> list[int]:
        (source, *read), (result, *written) = gathering.sources, gathering.results
        fields = [math.prod(gathering.counts), source.shape[1]]
        for count in gathering.counts[1:]:
            fields += radix_fields(count)
        steps = [*[self.steps[0]] * (3 - len(self.steps)), *self.steps]
        for band, step in zip(self._all_bands, steps, strict=True):
            for way in band, band.reversed():
                fields += [way.start, way.step, way.reach, way.size, *radix_fields(way.unit)]
            fields += [_bits(step, step.dtype), _bits(1 / step, step.dtype)]
            fields.append(_bits(1 / band.reach, self._real(gathering)))
        for spec in source, result, *(read + written or [result]):
            fields += [*spec.strides[:2], *[0] * (5 - spec.rank), *spec.strides[2:]]
        return fields

    def prepare(self, device: GpuDevice) -> Launch:
        gathering = self.gathering()
        macros, fields = self._macros(gathering), self._fields(gathering)
        blocks = -(-gathering.threads // THREADS)
        kernel = Kernel(device, "resampling", "resample", macros, fields, "4Q", blocks)
        source, result, *indices = self.operands
        clear = gathering.sparse and pointwise(device, "dx = 0;", {"dx": self.operands["dx"]}, {})

        def launch(call: Call) -> None:
            if clear:
                clear(call)
            given, reserve = vars(call), call.indices.pointer if indices else 0
            pointers = given[source].pointer, given[result].pointer, reserve
            for first in range(0, blocks, LARGEST_GRID):
                kernel(call.stream, *pointers, first, blocks=min(blocks - first, LARGEST_GRID))

        return launch
