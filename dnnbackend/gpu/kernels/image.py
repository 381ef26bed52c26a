"""The fields and macros of image.cu, for kernels that work on `(N, C, *spatial)` by position."""

import math
from typing import Any

from dnnbackend.gpu.kernels.axes import radix_fields, vector_width
from dnnbackend.gpu.kernels.source import VECTOR_BYTES, common_macros
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import accumulator
from dnnbackend.runtime.spec import Layout, TensorSpec

_PLANES = 4  # a thread takes so many channels-first planes, which share its index arithmetic
_BUSY_THREADS = 1 << 15  # fewer leave most of a GPU idle


def image_fields(*specs: TensorSpec, lanes: int = 1) -> list[int]:
    """The fields of an `Image` (image.cu) for each spec."""
    fields = []
    for spec in specs:
        missing = 5 - spec.rank
        sizes = [spec.shape[0], spec.shape[1] // lanes, *[1] * missing, *spec.shape[2:]]
        fields += [math.prod(sizes), *(field for size in sizes for field in radix_fields(size))]
        fields += [*spec.strides[:2], *[0] * missing, *spec.strides[2:]]
    return fields


def image_macros(problem: Problem, lanes: int, *reach: int) -> dict[str, Any]:
    """image.cu's macros. `reach` widens INDEX, as the padded input may far exceed any operand."""
    return {
        **common_macros(problem.operands.values(), *reach),
        "REAL": accumulator(problem.dtype),
        "T": problem.dtype,
        "LANES": lanes,
        "SPATIAL": problem.inputs[0].rank - 2,
        "CHANNELS_LAST": problem.layout == Layout.CHANNELS_LAST,
    }


def channel_lanes(problem: Problem) -> tuple[int, bool]:
    """How many channels a thread takes, and whether threads run along the channels."""
    specs, channels = problem.operands.values(), problem.inputs[0].shape[1]
    lanes = vector_width(specs, 1, VECTOR_BYTES // problem.dtype.itemsize)
    if lanes > 1 or problem.layout == Layout.CHANNELS_LAST:
        return lanes, True
    is_large = problem.outputs[0].size >= _BUSY_THREADS * _PLANES
    return math.gcd(_PLANES, channels) if is_large else 1, False
