"""Sums and means, and the gradient of a bias."""

import itertools
import math
from collections.abc import Collection, Iterator

from dnnbackend import Feature, Layout, Runner, UnsupportedError
from dnnbackend.extend import Slot
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.descriptors import Eltwise
from dnnbackend.onednn.enums import Algorithm, Arg, Propagation
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule, check_sample_size, memory_order
from dnnbackend.ops.bias import BiasGradientProblem
from dnnbackend.ops.reduce import ReduceProblem

# Terms are added one by one, so longer sums take several passes. That also gives threads work.
_LONGEST_ROW = 1 << 14
_LONGEST_COLUMN = 1 << 7


def sum_rows(schedule: Schedule, x: Slot, y: Slot, scale: float = 1) -> None:
    x, y = x.reshape((y.size, -1)), y.reshape((-1, 1))
    last = [Eltwise(Algorithm.ELTWISE_LINEAR, scale)] if scale != 1 else []
    description = schedule.describe("reduction", Algorithm.REDUCTION_SUM, x, y, 0, 0, post_ops=last)
    schedule.run(description, {Arg.SRC: x}, {Arg.DST: y})


def _sum_columns(schedule: Schedule, x: Slot, y: Slot, window: int, scale: float) -> None:
    """oneDNN reduces only rows quickly. An average over a power of two scales back exactly."""
    x, y = (each.reshape((*each.shape[:2], 1, -1)).permute((0, 3, 1, 2)) for each in (x, y))
    check_sample_size(x)
    after = y.shape[2] * window - x.shape[2]
    formats = (schedule.image(each, Layout.CHANNELS_LAST) for each in (x, y))
    description = schedule.describe(
        "pooling_forward",
        Propagation.FORWARD_INFERENCE,
        Algorithm.POOLING_AVG_INCLUDE_PADDING,
        *(*formats, (window, 1), (window, 1), (0, 0), (0, 0), (after, 0)),
        post_ops=[Eltwise(Algorithm.ELTWISE_LINEAR, window * scale)],
    )
    schedule.run(description, {Arg.SRC: x}, {Arg.DST: y})


def _sum_middle(schedule: Schedule, x: Slot, y: Slot | None, scale: float) -> Slot:
    """Over the second of three axes, into `y` or else a temporary."""
    outer, count, inner = x.shape
    if inner > 1:
        window = min(1 << (count - 1).bit_length(), _LONGEST_COLUMN)
    else:
        window = next(n for n in range(min(count, _LONGEST_ROW), 0, -1) if count % n == 0)
    if window == 1:
        raise UnsupportedError(f"a row of {count} cannot be divided")
    shape, is_last = (outer, -(-count // window), inner), window >= count
    sums = y.reshape(shape) if y and is_last else schedule.floats(*shape)
    if inner > 1:
        _sum_columns(schedule, x, sums, window, scale if is_last else 1)
    else:
        sum_rows(schedule, x, sums, scale if is_last else 1)
    return sums if is_last else _sum_middle(schedule, sums, y, scale)


def add_up(schedule: Schedule, x: Slot, axes: Collection[int], y: Slot, scale: float = 1) -> None:
    """`y` keeps the axes. Those that are neighbours in memory are summed together."""
    order = [axis for axis in memory_order(x) if x.shape[axis] > 1]
    runs = [
        (is_summed, math.prod(x.shape[axis] for axis in run))
        for is_summed, run in itertools.groupby(order, axes.__contains__)
    ]
    summed = [at for at, (is_summed, _) in enumerate(runs) if is_summed]
    if not summed or x.dtype == "float16":
        raise UnsupportedError("oneDNN would be no faster than NumPy")
    sizes = [size for _, size in runs]
    x, y = (each.permute(memory_order(x)) for each in (x, y))
    x = schedule.staged(x)
    direct = y if y.dtype == x.dtype and y.spec.is_packed() else None
    for at in reversed(summed):
        x = x.reshape((math.prod(sizes[:at]), sizes[at], -1))
        x = _sum_middle(schedule, x, *((direct, scale) if at == summed[0] else (None, 1)))
    if direct is None:
        schedule.copy(x.reshape(y.shape), y)


def _reduce(schedule: Schedule, problem: ReduceProblem) -> None:
    y = schedule["y"].reshape(problem.kept_shape)
    scale = 1 / problem.count if problem.operation == "mean" else 1
    add_up(schedule, schedule["x"], problem.axes, y, scale)


def reduce_runners(library: OneDnn, problem: ReduceProblem) -> Iterator[Runner]:
    """oneDNN's maximum and minimum lose NaN, and a gradient is only a copy."""
    if problem.kind == "forward" and not problem.selects and problem.count:
        yield from offer(library, "onednn", problem, _reduce, ANY_STRIDES)


def _bias_gradient(schedule: Schedule, problem: BiasGradientProblem) -> None:
    dy, db = schedule["dy"], schedule["db"]
    total = schedule.temporary_like(db) if problem.accumulate else db
    add_up(schedule, dy, (0, *range(2, dy.ndim)), total.reshape((1, -1, *[1] * (dy.ndim - 2))))
    if problem.accumulate:
        description = schedule.describe("binary", Algorithm.BINARY_ADD, total, total, total)
        before = schedule.staged(db)
        schedule.run(description, {Arg.SRC: before, Arg.SRC_1: total}, {Arg.DST: db})


def bias_gradient_runners(library: OneDnn, problem: BiasGradientProblem) -> Iterator[Runner]:
    return offer(library, "onednn", problem, _bias_gradient, ANY_STRIDES | {Feature.ACCUMULATE})
