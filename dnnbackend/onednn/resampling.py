"""Resizing and adaptive pooling."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy

from dnnbackend import Layout, Runner, TensorSpec, UnsupportedError
from dnnbackend.extend import Slot, place_of
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.enums import Algorithm, Arg, Propagation
from dnnbackend.onednn.redo import Launch, redo_unless_finite
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule, check_sample_size, memory_order
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingProblem
from dnnbackend.ops.resize import ResizeProblem

_HANDLES = ANY_STRIDES | {"linear_resize", "align_corners"}
_EXACT_POSITIONS = 1 << 22  # oneDNN computes (p + 0.5) * old in float32
_LONGEST_AXIS = 1 << 11  # of a dense matrix of weights
_BAND_ROWS = 16
_SMALL_PRODUCT = 1 << 19  # multiplications that cost less than several launches
_NARROW = 8  # fewer elements after an axis cannot fill a vector, so they join that axis

_Resampling = ResizeProblem | AdaptivePoolingProblem


def _ends(schedule: Schedule, problem: _Resampling) -> tuple[Slot, Slot]:
    source, result = ("dy", "dx") if problem.kind == "backward" else ("x", "y")
    return schedule[source], schedule[result]


def _has_our_weights(problem: ResizeProblem, old: int, new: int) -> bool:
    """oneDNN's nearest is another element, and its linear weights come from rounded positions."""
    if new % old or old * new > _EXACT_POSITIONS or problem.align_corners:
        return False
    if problem.mode == "nearest":
        return problem.is_exact(old, new)
    return new > old and (new // old).bit_count() == 1  # a weight of 0 would spoil an infinity


def _resize(schedule: Schedule, problem: ResizeProblem) -> None:
    if not all(_has_our_weights(problem, *sizes) for sizes in problem.sizes):
        raise UnsupportedError("oneDNN would sample at other positions")
    is_nearest, (source, result) = problem.mode == "nearest", _ends(schedule, problem)
    algorithm = Algorithm.RESAMPLING_NEAREST if is_nearest else Algorithm.RESAMPLING_LINEAR
    check_sample_size(source, result)
    x, y = (schedule.image(each, problem.layout) for each in (source, result))
    if problem.kind == "backward":
        x, y = y, x
    kind = Propagation.FORWARD_TRAINING
    forward = schedule.describe("resampling_forward", kind, algorithm, None, x, y)
    if problem.kind == "forward":
        schedule.run(forward, {Arg.SRC: source}, {Arg.DST: result})
    else:
        description = schedule.describe("resampling_backward", algorithm, None, x, y, forward)
        schedule.run(description, {Arg.DIFF_DST: source}, {Arg.DIFF_SRC: result})


def _resize_weights(problem: ResizeProblem, old: int, new: int) -> Any:
    targets, sources, weights = problem.taps(old, new)
    matrix = numpy.zeros((new, old))
    matrix[targets, sources] = weights
    return matrix


def _average_weights(old: int, new: int) -> Any:
    targets, sources = numpy.ogrid[:new, :old]
    is_inside = (targets * old < (sources + 1) * new) & (sources * new < (targets + 1) * old)
    return is_inside / is_inside.sum(1, keepdims=True)


class _Band(NamedTuple):
    """Some rows of a matrix, and the columns in which they have weights."""

    rows: slice
    columns: slice
    weights: Any


def _bands(matrix: Any, outer: int, inner: int) -> Iterator[_Band]:
    """For a tensor of the shape (outer, columns, inner). None is a vector, which would be slow."""
    is_small = outer * matrix.size * inner < _SMALL_PRODUCT
    count = 1 if is_small else -(-len(matrix) // _BAND_ROWS)
    for at in range(count):
        rows = slice(at * len(matrix) // count, (at + 1) * len(matrix) // count)
        used = numpy.flatnonzero(matrix[rows].any(0)).tolist() or [0]
        columns = slice(max(min(used[0], used[-1] - 1), 0), max(used[-1] + 1, 2))
        block = matrix[rows, columns]
        weights = numpy.kron(block, numpy.eye(inner)).T if inner < _NARROW else block[None]
        yield _Band(rows, columns, weights)


def _constants(schedule: Schedule, arrays: list[Any]) -> Iterator[Slot]:
    """Slots that one step fills."""
    values = numpy.concatenate([each.ravel() for each in arrays], dtype=numpy.float32)
    slot = schedule.floats(values.size)
    schedule.in_numpy(lambda _, room: numpy.copyto(room, values), slot)
    ends = itertools.accumulate(each.size for each in arrays)
    return (slot[end - a.size : end].reshape(a.shape) for a, end in zip(arrays, ends, strict=True))


def _multiply(schedule: Schedule, weights: Slot, x: Slot, y: Slot) -> None:
    a, b = weights, x
    if x.shape[2] < _NARROW:
        a, b, y = x.reshape((x.shape[0], -1)), weights, y.reshape((y.shape[0], -1))
    description = schedule.describe("matmul", a, b, None, y)
    schedule.run(description, {Arg.SRC: a, Arg.WEIGHTS: b}, {Arg.DST: y})


def _by_products(
    schedule: Schedule, problem: _Resampling, weights: Callable[[int, int], Any], exact: Launch
) -> None:
    """A matrix for each axis. Its zeros would spread a NaN, so then `exact` does it again."""
    if max(map(max, problem.sizes)) > _LONGEST_AXIS or problem.dtype not in ("float32", "bfloat16"):
        raise UnsupportedError("oneDNN would be no faster than NumPy")
    source, result = _ends(schedule, problem)
    order = memory_order(max(source, result, key=lambda each: each.size))
    source, result = source.permute(order), result.permute(order)
    axes = [at for at in range(source.ndim) if source.shape[at] != result.shape[at]]
    if not axes:
        raise UnsupportedError("it is only a copy")
    shape, passes = list(source.shape), []
    for at in axes if result.size < source.size else axes[::-1]:  # the most work in the widest rows
        matrix = weights(*problem.sizes[order[at] - 2])
        outer, inner = math.prod(shape[:at]), math.prod(shape[at + 1 :])
        shape[at] = result.shape[at]
        bands = list(_bands(matrix.T if problem.kind == "backward" else matrix, outer, inner))
        passes.append((TensorSpec((outer, shape[at], inner), "float32"), bands))
    constants = _constants(schedule, [band.weights for _, bands in passes for band in bands])
    first = x = schedule.staged(source)
    is_direct = result.dtype == x.dtype and result.spec.is_packed()
    for number, (spec, bands) in enumerate(passes, 1):
        is_result = is_direct and number == len(passes)
        y = result.reshape(spec.shape) if is_result else schedule.temporary(spec)
        x = x.reshape((y.shape[0], -1, y.shape[2]))
        for band in bands:
            _multiply(schedule, next(constants), x[:, band.columns], y[:, band.rows])
        x = y
    if not is_direct:
        schedule.copy(x.reshape(result.shape), result)
    redo_unless_finite(schedule, min(first, x, key=lambda each: each.size), exact)


def resize_runners(library: OneDnn, problem: ResizeProblem, exact: Launch) -> Iterator[Runner]:
    is_copy = problem.mode == "nearest" and problem.kind == "forward"
    is_cheap = problem.mode == "nearest" or problem.kind == "forward"
    if is_copy or (is_cheap and problem.layout == Layout.CHANNELS_LAST):  # else products are faster
        yield from offer(library, "onednn", problem, _resize, _HANDLES)
    if not is_copy:
        write = partial(_by_products, weights=partial(_resize_weights, problem), exact=exact)
        yield from offer(library, "onednn_matmul", problem, write, _HANDLES)


def adaptive_runners(
    library: OneDnn, problem: AdaptivePoolingProblem, exact: Launch
) -> Iterator[Runner]:
    is_global = math.prod(problem.y.shape[2:]) == 1
    is_wide_max = problem.mode == "max" and problem.layout == Layout.CHANNELS_LAST  # slow in NumPy
    if is_global and problem.kind != "backward" and not is_wide_max:
        yield place_of("as_reduction")
    is_plain = all(old >= new and old % new <= 1 for old, new in problem.sizes)
    if is_plain and (problem.mode == "max" or not is_global):
        yield place_of("as_pooling")
    if problem.mode == "average":
        write = partial(_by_products, weights=_average_weights, exact=exact)
        yield from offer(library, "onednn_matmul", problem, write, ANY_STRIDES)
