"""Softmax along one axis."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy

from dnnbackend import Call, Feature, Runner, TensorSpec, UnsupportedError
from dnnbackend.extend import Slot
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.enums import Algorithm, Arg, Propagation
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule, packed
from dnnbackend.ops.softmax import SoftmaxProblem

# oneDNN's logarithm is off by up to 60 roundoffs, which only a long row's own sum may also be.
_SHORTEST_LOG_ROW = 32
_PARTS = 64


def _algorithm(log: bool) -> Algorithm:
    return Algorithm.SOFTMAX_LOG if log else Algorithm.SOFTMAX_ACCURATE


def normalize_rows(schedule: Schedule, x: Slot, y: Slot, log: bool = False) -> None:
    """The softmax along the last axis. A row that should be all NaN gets at least one."""
    arguments = _algorithm(log), packed(x), packed(y), y.ndim - 1
    description = schedule.describe("softmax_forward", Propagation.FORWARD_INFERENCE, *arguments)
    schedule.run(description, {Arg.SRC: x}, {Arg.DST: y})


def _rows(schedule: Schedule, problem: SoftmaxProblem) -> Iterator[Slot]:
    """The operands with the axis last, and the others in the order of the result's memory."""
    strides = schedule[problem.output_names[0]].strides
    order = sorted(range(len(strides)), key=lambda axis: (axis == problem.axis, -strides[axis]))
    return (schedule[name].permute(order) for name in problem.input_names + problem.output_names)


def _mend_zeros(_: Call, x: Any, y: Any, least: Any) -> None:
    """oneDNN leaves zeros beside a NaN, and flushes powers up to 1.42 times the smallest normal."""
    if least.all() and y[..., 0].min() > 0:  # a NaN may hide a zero from oneDNN's minimum
        return
    bits = y.view(f"u{y.itemsize}")  # ordered as the probabilities are, with NaN last
    largest = bits.max(-1, keepdims=True).view(y.dtype)
    y[numpy.isnan(largest[..., 0])] = math.nan
    peaked = largest[..., 0] > 0.7  # in other rows, what was flushed would be subnormal
    shifted = x[peaked].astype(numpy.float32, copy=False)
    shifted -= shifted.max(-1, keepdims=True)
    if (flushed := (shifted > -87.4) & (shifted < -86.9)).any():
        y[peaked] = numpy.where(flushed, numpy.exp(shifted) * largest[peaked], y[peaked])


def _mend_logs(_: Call, y: Any) -> None:
    """oneDNN leaves -inf beside a NaN, so one column shows that most rows are sound."""
    if not y[..., 0].min() > -math.inf and numpy.isnan(y.max()):
        y[numpy.isnan(y.max(-1))] = math.nan


def _least_of_parts(schedule: Schedule, y: Slot) -> Slot:
    """Something that has a zero if `y` has. It is small, if oneDNN's threads can find it."""
    with contextlib.suppress(UnsupportedError):
        parts = schedule.reshaped(y, (math.gcd(y.size, _PARTS), -1), may_copy=False)
        least = schedule.temporary(TensorSpec((parts.shape[0], 1), y.dtype))
        description = schedule.describe("reduction", Algorithm.REDUCTION_MIN, parts, least, 0, 0)
        schedule.run(description, {Arg.SRC: parts}, {Arg.DST: least})
        return least
    return y


def probabilities(schedule: Schedule, x: Slot, y: Slot) -> None:
    """`normalize_rows` with our semantics. `y` must not be `x`."""
    normalize_rows(schedule, x, y)
    schedule.in_numpy(_mend_zeros, x, y, _least_of_parts(schedule, y))


def _forward(schedule: Schedule, problem: SoftmaxProblem) -> None:
    x, y = _rows(schedule, problem)
    if problem.log:
        normalize_rows(schedule, x, y, log=True)
        return schedule.in_numpy(_mend_logs, y)
    if problem.in_place:
        schedule.copy(x, x := schedule.temporary_like(x, dtype=x.dtype))
    probabilities(schedule, x, y)


def _keep_nan(_: Call, y: Any, dx: Any) -> None:
    """oneDNN's exponential makes NaN infinite."""
    if numpy.isnan(y.max()):
        dx[numpy.isnan(y)] = math.nan


def _backward(schedule: Schedule, problem: SoftmaxProblem) -> None:
    y, dy, dx = _rows(schedule, problem)
    rows, algorithm, axis = packed(dx), _algorithm(problem.log), dx.ndim - 1
    kind = Propagation.FORWARD_TRAINING
    forward = schedule.describe("softmax_forward", kind, algorithm, rows, rows, axis)
    description = schedule.describe("softmax_backward", algorithm, rows, rows, rows, axis, forward)
    schedule.run(description, {Arg.DST: y, Arg.DIFF_DST: dy}, {Arg.DIFF_SRC: dx})
    if problem.log:
        schedule.in_numpy(_keep_nan, y, dx)


def runners(library: OneDnn, problem: SoftmaxProblem) -> Iterator[Runner]:
    handles, length = ANY_STRIDES | {"log_softmax", Feature.IN_PLACE}, problem.y.shape[problem.axis]
    if problem.dx is None:
        if length >= _SHORTEST_LOG_ROW or not problem.log:
            yield from offer(library, "onednn", problem, _forward, handles)
    # Three transposes would be slower than NumPy, and `_keep_nan` reads y after dx is written.
    elif problem.dx.strides[problem.axis] == 1 and not (problem.log and problem.in_place):
        yield from offer(library, "onednn", problem, _backward, handles)
