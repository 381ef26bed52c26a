"""The descriptors through which Hopper's copy engine reads and writes 16-bit tensors."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.execution import PACKS_PER_PLAN
from dnnbackend.ops.convolution import ConvolutionBase, filter_reach
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.spec import TensorSpec

MAP_BYTES, MAP_ALIGNMENT = 128, 64
MapAt = Callable[[int], bytes]  # gives the map for a tensor's address

_ITEM_BYTES = 2
_FARTHEST_CORNER, _LONGEST_STRIDE = 127, 8
# The driver's enums.
_UINT16 = 1
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # by the bytes in a box's row
_NOT_INTERLEAVED = _FILL_WITH_ZEROS = 0
_PROMOTE_TO_128_BYTES = 2


def _array(kind: Any, values: Sequence[int]) -> Any:
    return (kind * len(values))(*values)


def _encoder(
    device: CudaDevice,
    function: str,
    sizes: Sequence[int],
    pitches: Sequence[int],
    box_columns: int,
    *box: Any,
) -> MapAt:
    """The axes are innermost first, and `pitches` are the strides of all but the first."""
    encode = device.driver.bare(function)
    pitches = [pitch * _ITEM_BYTES for pitch in pitches]
    layout = _array(c_uint64, sizes), _array(c_uint64, pitches), *box
    swizzle = _SWIZZLES[box_columns * _ITEM_BYTES]
    options = _NOT_INTERLEAVED, swizzle, _PROMOTE_TO_128_BYTES, _FILL_WITH_ZEROS

    @functools.lru_cache(PACKS_PER_PLAN)
    def map_at(address: int) -> bytes:
        device.ensure_context()
        room = ctypes.create_string_buffer(MAP_BYTES + MAP_ALIGNMENT)
        start = ctypes.addressof(room) + -ctypes.addressof(room) % MAP_ALIGNMENT
        if status := encode(
            c_void_p(start), _UINT16, len(sizes), c_void_p(address), *layout, *options
        ):
            raise device.driver.error(function, status)
        return ctypes.string_at(start, MAP_BYTES)

    return map_at


def boxes(
    device: CudaDevice, sizes: Sequence[int], pitches: Sequence[int], box: Sequence[int]
) -> MapAt:
    steps = _array(c_uint32, [1] * len(box))
    function = "cuTensorMapEncodeTiled"
    return _encoder(device, function, sizes, pitches, box[0], _array(c_uint32, box), steps)


def rows(device: CudaDevice, matrix: TensorSpec, columns: int, count: int) -> MapAt:
    """For some columns of `count` rows. It has four axes, like an image that is one pixel high."""
    sizes = *matrix.shape[::-1], 1, 1
    return boxes(device, sizes, [matrix.strides[0]] * 3, (columns, count, 1, 1))


def _axes(image: TensorSpec) -> tuple[list[int], list[int]]:
    """The sizes and pitches. An axis of one element may have any stride, but not any pitch."""
    pitches = [image.strides[axis] if image.shape[axis] > 1 else 8 for axis in (3, 2, 0)]
    return [image.shape[axis] for axis in (1, 3, 2, 0)], pitches


def patches(device: CudaDevice, image: TensorSpec, channels: int, height: int, width: int) -> MapAt:
    return boxes(device, *_axes(image), (channels, width, height, 1))


def _corners(problem: ConvolutionBase) -> tuple[list[int], list[int]]:
    """How far the windows' first pixels reach beyond the image's first pixel, and its last."""
    conv = problem.conv
    reach = filter_reach(problem.w.shape[2:], conv.dilation)
    upper = [after + 1 - size for (_, after), size in zip(conv.padding, reach, strict=True)]
    return [-before for before, _ in conv.padding], upper


def has_windows(problem: Problem) -> bool:
    """Whether it is a 2-D convolution within the limits of `windows`."""
    if not isinstance(problem, ConvolutionBase) or problem.x.rank != 4:
        return False
    x, conv, (lower, upper) = problem.x, problem.conv, _corners(problem)
    sizes, pitches = _axes(x)
    distances = *lower, *upper, *filter_reach(problem.w.shape[2:], conv.dilation)
    return (
        x.aligned
        and x.strides[1] == 1
        and all(count > 0 and count % 8 == 0 for count in (sizes[0], *pitches))
        and max(map(abs, distances)) <= _FARTHEST_CORNER
        and max(conv.stride) <= _LONGEST_STRIDE
    )


def windows(device: CudaDevice, problem: ConvolutionBase, channels: int, count: int) -> MapAt:
    """For some channels of one tap, in each of `count` successive windows of a 2-D image."""
    lower, upper = _corners(problem)
    return _encoder(
        device,
        "cuTensorMapEncodeIm2col",
        *_axes(problem.x),
        channels,
        *(_array(c_int, lower[::-1]), _array(c_int, upper[::-1]), channels, count),
        _array(c_uint32, [1, *problem.conv.stride[::-1], 1]),
    )
