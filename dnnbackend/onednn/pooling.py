"""Pooling. Functions that take `exact` launch it for the data that oneDNN gets wrong."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy

from dnnbackend import Call, Feature, Layout, Runner, TensorSpec, UnsupportedError
from dnnbackend.extend import Slot, place_of
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.descriptors import Description
from dnnbackend.onednn.enums import Algorithm, Arg, Propagation
from dnnbackend.onednn.redo import Launch, redo_unless_finite
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule, check_sample_size
from dnnbackend.onednn.sums import add_up
from dnnbackend.ops.pooling import PoolingProblem

_WINDOWS = Feature.PADDING, Feature.ASYMMETRIC, Feature.STRIDE, Feature.CEIL_MODE
_HANDLES = ANY_STRIDES | {*_WINDOWS, Feature.INDICES}
_WIDEST_WINDOW = 128  # the kernel unrolls the last axis
_LONGEST_SUM = 1024  # its terms are added one by one
_LOWEST = numpy.finfo(numpy.float32).min


def _algorithm(problem: PoolingProblem) -> Algorithm:
    pooling = problem.pooling
    if pooling.mode == "max":
        return Algorithm.POOLING_MAX
    if math.prod(pooling.window) > _LONGEST_SUM:
        raise UnsupportedError("so long a sum would be inexact")
    if pooling.mode == "average" or Feature.PADDING not in problem.features:
        return Algorithm.POOLING_AVG_EXCLUDE_PADDING
    if pooling.ceil_mode:
        raise UnsupportedError("oneDNN would count the overhang as padding")
    return Algorithm.POOLING_AVG_INCLUDE_PADDING


def _describe(
    schedule: Schedule, problem: PoolingProblem, layout: Layout, dtype: Any
) -> tuple[Description, Slot, Slot]:
    """The primitive, and stand-ins for x and y as it wants them."""
    pooling = problem.pooling
    if pooling.window[-1] > _WIDEST_WINDOW:
        raise UnsupportedError("the window is too wide")
    x, y = (
        Slot("", 0, TensorSpec.packed(s.shape, dtype, layout), 1) for s in (problem.x, problem.y)
    )
    check_sample_size(x, y)
    before = [pad for pad, _ in pooling.padding]
    axes = zip(x.shape[2:], y.shape[2:], pooling.stride, pooling.window, before, strict=True)
    after = [max((new - 1) * step + taps - pad - old, 0) for old, new, step, taps, pad in axes]
    geometry = pooling.stride, pooling.window, [0] * len(before), before, after
    formats = schedule.image(x, layout), schedule.image(y, layout)
    arguments = _algorithm(problem), *formats, *geometry
    is_inference = problem.kind == "forward"
    kind = Propagation.FORWARD_INFERENCE if is_inference else Propagation.FORWARD_TRAINING
    description = schedule.describe("pooling_forward", kind, *arguments)
    if problem.kind == "backward":
        description = schedule.describe("pooling_backward", *arguments, description)
    if not description.implementation.startswith("jit"):
        raise UnsupportedError(f"oneDNN has only {description.implementation} for its pooling")
    return description, x, y


def _fastest(
    schedule: Schedule, problem: PoolingProblem, dtype: Any
) -> tuple[Description, Slot, Slot]:
    """Only AVX-512 has a kernel for channels-first, and not for every shape."""
    try:
        return _describe(schedule, problem, problem.layout, dtype)
    except UnsupportedError:
        return _describe(schedule, problem, Layout.CHANNELS_LAST, dtype)


def _workspace(schedule: Schedule, description: Description, y: Slot) -> Slot:
    """oneDNN's reserve: which tap of each window won, in row-major order."""
    is_narrow = description.format_of(Arg.WORKSPACE).nbytes < 4 * y.size
    return schedule.temporary(y.spec.like(dtype="uint8" if is_narrow else "int32"))


def _window_starts(problem: PoolingProblem) -> Any:
    """The position in x of each window's first tap, as if x went on into the padding."""
    pooling, starts = problem.pooling, numpy.zeros((), numpy.int64)
    axes = zip(
        problem.x.shape[2:], problem.y.shape[2:], pooling.stride, pooling.padding, strict=True
    )
    for old, new, step, (before, _) in axes:
        starts = numpy.add.outer(starts * old, numpy.arange(new) * step - before)
    return starts.astype(numpy.int32)


def _recount(numbers: Any, old: tuple[int, ...], new: tuple[int, ...], out: Any) -> None:
    """From row-major positions in one shape to those of the same coordinates in another."""
    numpy.copyto(out, numbers, "unsafe")
    for axis in range(1, len(old)):
        weight = numpy.int64((new[axis] - old[axis]) * math.prod(new[axis + 1 :]))
        rows = (numbers // math.prod(old[axis:])).astype(out.dtype, copy=False)
        rows *= weight.astype(out.dtype)  # may wrap around, as the sum does again
        out += rows


def _forward(schedule: Schedule, problem: PoolingProblem, exact: Launch) -> None:
    # For 16-bit data, oneDNN 3.2 stores a tap that needs 32 bits as if it were such a number.
    has_wide_taps = problem.indices and math.prod(problem.pooling.window) >= 256
    dtype = "float32" if has_wide_taps and problem.dtype.itemsize == 2 else problem.dtype
    description, like_x, like_y = _fastest(schedule, problem, dtype)
    x, y = schedule.staged(schedule["x"], like_x.layout, dtype), schedule["y"]
    taps = _workspace(schedule, description, like_y) if problem.indices else None
    schedule.run(description, {Arg.SRC: x}, {Arg.DST: y, Arg.WORKSPACE: taps})
    if taps:
        starts = _window_starts(problem)
        may_pick_padding = Feature.PADDING in problem.features and problem.dtype == "float32"

        def to_positions(call: Call, taps: Any, y: Any, indices: Any) -> None:
            _recount(taps, problem.pooling.window, problem.x.shape[2:], indices)
            indices += starts
            if may_pick_padding and y.min() == _LOWEST:
                exact(call)

        schedule.in_numpy(to_positions, taps, y, schedule["indices"])
    if problem.pooling.mode == "max":  # it starts from the lowest float32, and skips NaN
        redo_unless_finite(schedule, x, exact)


def _backward(schedule: Schedule, problem: PoolingProblem, exact: Launch) -> None:
    """In float32, since oneDNN rounds dx after each window that adds to it."""
    if problem.dtype not in ("float32", "bfloat16"):
        raise UnsupportedError(f"oneDNN has no fast pooling of {problem.dtype}")
    description, _, like_y = _fastest(schedule, problem, "float32")
    taps = _workspace(schedule, description, like_y) if problem.indices else None
    if taps:
        starts, sizes, window = _window_starts(problem), problem.x.shape[2:], problem.pooling.window
        if any(each > size for each, size in zip(window[1:], sizes[1:], strict=True)):
            raise UnsupportedError("a distance from the window's start could mean two taps")

        def to_taps(call: Call, indices: Any, distances: Any, taps: Any) -> None:
            if indices.view(numpy.uint32).max() >= math.prod(sizes):
                exact(call)  # which raises the error for a wrong reserve
            _recount(numpy.subtract(indices, starts, out=distances), sizes, window, taps)

        with schedule.scope():
            distances = schedule.temporary(taps.spec.like(dtype="int32"))
            schedule.in_numpy(to_taps, schedule["indices"], distances, taps)
    reads = {Arg.DIFF_DST: schedule["dy"], Arg.WORKSPACE: taps}
    schedule.run(description, reads, {Arg.DIFF_SRC: schedule["dx"]})


def _is_global_average(problem: PoolingProblem) -> bool:
    pooling, sizes = problem.pooling, problem.x.shape[2:]
    covers = all(taps >= size for taps, size in zip(pooling.window, sizes, strict=True))
    return pooling.mode != "max" and covers and Feature.PADDING not in problem.features


def _global_average(schedule: Schedule, problem: PoolingProblem) -> None:
    """A window of any size, as a sum in several passes."""
    share = 1 / math.prod(problem.x.shape[2:])
    if problem.kind != "backward":
        return add_up(schedule, schedule["x"], range(2, problem.x.rank), schedule["y"], share)

    def spread(_: Call, dy: Any, dx: Any) -> None:
        dx[...] = (dy.astype(numpy.float64) * share).astype(dx.dtype)

    schedule.in_numpy(spread, schedule["dy"], schedule["dx"])


def runners(library: OneDnn, problem: PoolingProblem, exact: Launch) -> Iterator[Runner]:
    if problem.lacks_indices:
        yield place_of("recomputed_indices")
        return
    if _is_global_average(problem) and math.prod(problem.pooling.window) > _LONGEST_SUM:
        yield from offer(library, "onednn", problem, _global_average, _HANDLES)
        return
    write = partial(_backward if problem.kind == "backward" else _forward, exact=exact)
    yield from offer(library, "onednn", problem, write, _HANDLES)
