"""`transform` and `fill` by our own kernels, with tiles for a copy from one layout to another."""

import struct

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.axes import (
    Axis,
    axes_fields,
    item_count,
    merged_axes,
    power_of_two,
    widest_vector,
)
from dnnbackend.gpu.kernels.pointwise import pointwise
from dnnbackend.gpu.kernels.source import THREADS, VECTOR_BYTES, Kernel, blocks_for, common_macros
from dnnbackend.ops.tensor import FillProblem, TransformProblem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.runtime.dtypes import float64, int64
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.views import broadcast_strides

_LEAST_SIZE = 1 << 14  # a smaller copy takes no longer than its launch, however it is done
_LARGE_SIZE = 1 << 21  # this many elements fill a GPU even in large tiles
_SMALL_SIDE, _LARGE_SIDE = 32, 64


def _as_bits(spec: TensorSpec) -> TensorSpec:
    """Kernels compute in floats. An int64 keeps every digit as the float64 that has its bits."""
    return TensorSpec(spec.shape, float64, spec.strides, spec.aligned)


def _moves_bits(problem: TransformProblem) -> bool:
    return problem.x.dtype == problem.y.dtype == int64 and not problem.scaled


def _operands(problem: TransformProblem) -> tuple[TensorSpec, TensorSpec]:
    x, y = problem.x, problem.y
    return (_as_bits(x), _as_bits(y)) if _moves_bits(problem) else (x, y)


def _tiled(
    device: GpuDevice, problem: TransformProblem, y_axis: Axis, x_axis: Axis, others: list[Axis]
) -> Launch:
    """`y_axis` and `x_axis` are those on which y and x are contiguous."""
    x, y = _operands(problem)
    (y_size, (_, x_pitch)), (x_size, (y_pitch, _)) = y_axis, x_axis
    is_large = y.size >= _LARGE_SIZE and max(x.dtype.itemsize, y.dtype.itemsize) < 4
    side = _LARGE_SIDE if is_large else _SMALL_SIDE
    # A tile is square, unless one axis is too short for that.
    x_span = min(power_of_two(x_size), side * side // min(power_of_two(y_size), side))
    y_span = min(power_of_two(y_size), side * side // x_span)
    tiles = [
        (-(-y_size // y_span), (y_span, y_span * x_pitch, y_span, 0)),
        (-(-x_size // x_span), (x_span * y_pitch, x_span, 0, x_span)),
        *((size, (*steps, 0, 0)) for size, steps in others),
    ]
    most = side * side // THREADS
    x_lanes, y_lanes = (min(VECTOR_BYTES // spec.dtype.itemsize, most) for spec in (x, y))
    macros = {
        **common_macros([x, y], items=y.size),
        "X": x.dtype,
        "Y": y.dtype,
        "MOVES_BITS": _moves_bits(problem),
        "TILE_RANK": len(tiles),
        "X_SPAN": x_span,
        "Y_SPAN": y_span,
        "X_LANES": widest_vector(x_lanes, [x_axis, y_axis, *others], {1: x}),
        "Y_LANES": widest_vector(y_lanes, [y_axis, x_axis, *others], {0: y}),
    }
    fields = [*axes_fields(tiles, len(tiles)), y_size, x_size, y_pitch, x_pitch]
    blocks = blocks_for(item_count(tiles), 1)
    kernel = Kernel(device, "transpose", "transpose", macros, fields, "QQd", blocks)
    return lambda call: kernel(call.stream, call.y.pointer, call.x.pointer, call.scale)


def transform(device: GpuDevice, problem: TransformProblem) -> Launch:
    x, y = _operands(problem)
    y_axis, *others = merged_axes(y.shape, [y.strides, broadcast_strides(x, y.shape)])
    x_axis = next((axis for axis in others if axis[1][1] == 1), None)
    if x_axis and y_axis[1][0] == 1 and y.size >= _LEAST_SIZE and x_axis[0] * y_axis[0] >= THREADS:
        others.remove(x_axis)
        return _tiled(device, problem, y_axis, x_axis, others)
    body = "y = x;" if _moves_bits(problem) else "y = scale * x;"
    return pointwise(device, body, {"y": y}, {"x": x}, ["scale"])


def fill(device: GpuDevice, problem: FillProblem) -> Launch:
    if problem.dtype != int64:
        return pointwise(device, "y = value;", {"y": problem.y}, {}, ["value"])
    fill_bits = fill(device, FillProblem(y=_as_bits(problem.y)))

    def launch(call: Call) -> None:
        [bits] = struct.unpack("d", struct.pack("q", call.value))
        fill_bits(Call(y=call.y, value=bits, stream=call.stream))

    return launch
