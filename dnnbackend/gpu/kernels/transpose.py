"""`transform` by our own kernels, with tiles for a copy from one layout to another."""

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
from dnnbackend.ops.tensor import TransformProblem
from dnnbackend.planning.runner import Launch
from dnnbackend.runtime.views import broadcast_strides

_LEAST_SIZE = 1 << 14  # a smaller copy takes no longer than its launch, however it is done
_LARGE_SIZE = 1 << 21  # this many elements fill a GPU even in large tiles
_SMALL_SIDE, _LARGE_SIDE = 32, 64


def _tiled(
    device: GpuDevice, problem: TransformProblem, y_axis: Axis, x_axis: Axis, others: list[Axis]
) -> Launch:
    """`y_axis` and `x_axis` are those on which y and x are contiguous."""
    x, y = problem.x, problem.y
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
    x, y = problem.x, problem.y
    y_axis, *others = merged_axes(y.shape, [y.strides, broadcast_strides(x, y.shape)])
    x_axis = next((axis for axis in others if axis[1][1] == 1), None)
    if x_axis and y_axis[1][0] == 1 and y.size >= _LEAST_SIZE and x_axis[0] * y_axis[0] >= THREADS:
        others.remove(x_axis)
        return _tiled(device, problem, y_axis, x_axis, others)
    return pointwise(device, "y = scale * x;", {"y": y}, {"x": x}, ["scale"])
