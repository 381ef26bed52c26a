"""Checks of softmax. Its bounds depend on the logits' differences, never on their size."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy

from dnnbackend.conformance.bounds.model import Context, Errors, roundoff, sum_error
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.families import rows
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import softmax as ops
from dnnbackend.ops.softmax import LOG_SOFTMAX, SoftmaxProblem
from dnnbackend.reference.formulas.softmax import softmax
from dnnbackend.runtime.dtypes import Array, DType, accumulator, float64, ignoring_float_errors
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.support.describing import describe

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


# Cases


def _draw_rows(d: CaseBuilder) -> tuple[Shape, int]:
    shape = rows.draw_shape(d)
    axis = d.pick(-1, -1, *range(len(shape)))
    return rows.stretched(d, shape, axis), axis


def _draw(d: CaseBuilder) -> Case:
    shape, axis = _draw_rows(d)
    return d.case(ops.softmax(d.tensor(shape), axis, d.has(LOG_SOFTMAX)), rows.EVERY_DATA)


def _draw_backward(d: CaseBuilder) -> Case:
    shape, axis = _draw_rows(d)
    y, dy = d.tensor(shape, writable=True), d.tensor(shape)
    return d.case(ops.softmax_backward(y, dy, axis, d.has(LOG_SOFTMAX)), rows.EVERY_DATA)


def _fixed(operation: str, operands: int, dtype: DType) -> Iterator[Case]:
    tensors = [TensorSpec((24, 200), dtype)] * operands
    for log in False, True:
        problem = describe(operation, *tensors, log=log)
        for data in Data.NORMAL, Data.NON_FINITE, Data.WIDE, Data.LARGE_MEAN:
            yield Case(problem, data=data)


def masked(logits: Array, axis: int, rng: numpy.random.Generator) -> Array:
    """With -inf over the start of some rows, which trips a running maximum, and all of others."""
    is_early = rows.places(logits, axis) < logits.shape[axis] * 3 // 4
    start = rows.some_rows(rng, logits, axis, 0.3) & is_early
    return numpy.where(start | rows.some_rows(rng, logits, axis, 0.15), -numpy.inf, logits)


def _logits(case: Case, x: Array, axis: int, rng: numpy.random.Generator) -> Array:
    wide = x.astype(float64)
    if case.data == Data.NON_FINITE:
        return masked(wide, axis, rng)
    if case.data == Data.WIDE:
        largest = float(ml_dtypes.finfo(x.dtype).max)
        wide = numpy.where(rows.some_rows(rng, x, axis, 0.2), largest * numpy.sign(wide), wide)
        return numpy.where(rows.some_rows(rng, x, axis, 0.15), -largest, wide)
    return wide


def _adjust(case: Case, arrays: dict[str, Array], rng: numpy.random.Generator) -> None:
    """The backward pass has no `x`, so its `y` is drawn as logits and then made their result."""
    problem: Any = case.problem
    name = problem.input_names[0]
    if problem.is_empty:
        return

    def adjust() -> None:
        values = _logits(case, arrays[name], problem.axis, rng)
        if problem.kind == "backward":
            values = softmax(values, problem.axis, problem.log)
        rows.overwrite(arrays[name], problem.operands[name], values)

    ignoring_float_errors(adjust)


# Bounds


def _exp_error(exponent: Array, error: Any, dtype: DType) -> Any:
    """A GPU's `exp2(exponent * log2(e))` rounds the product, and flushes subnormal results."""
    wide, power = accumulator(dtype), numpy.exp(exponent)
    relative = error + roundoff(wide) * (8 + 3 * abs(exponent))
    return numpy.where(power > 0, power * relative, 0) + float(numpy.finfo(wide).smallest_normal)


def log_probability_error(logs: Array, count: int, dtype: DType) -> Any:
    """The error of `x - max - log(sum(exp(x - max)))`, over rows of `count` elements.

    The sum has its worst case, since equal terms all round one way. The errors of its exponentials,
    and of a running maximum's corrections, grow with the row's entropy: at most `log(count)`.
    """
    return roundoff(accumulator(dtype)) * (3 * abs(logs) + count + 8 * math.log(count) + 16)


def probability_error(logs: Array, count: int, dtype: DType) -> Any:
    return _exp_error(logs, log_probability_error(logs, count, dtype), dtype)


def _count(problem: SoftmaxProblem) -> int:
    return max(problem.y.shape[problem.axis], 1)


def _bound(problem: SoftmaxProblem, given: Context) -> Errors:
    error = log_probability_error if problem.log else probability_error
    return {"y": error(softmax(given.x, problem.axis, log=True), _count(problem), problem.dtype)}


def _bound_backward(problem: SoftmaxProblem, given: Context) -> Errors:
    y, dy, dtype = given.y, abs(given.dy), problem.dtype
    terms = (dy if problem.log else dy * y).sum(problem.axis, keepdims=True)
    of_sum = sum_error(_count(problem) + 2, terms, dtype)
    of_dy = 4 * roundoff(accumulator(dtype)) * dy
    if problem.log:
        return {"dx": of_dy + numpy.exp(y) * of_sum + _exp_error(y, 0, dtype) * terms}
    return {"dx": y * (of_dy + of_sum) + float(numpy.finfo(accumulator(dtype)).smallest_normal)}


register_checks(
    ops.SOFTMAX,
    Checks(_draw, _bound, partial(_fixed, "softmax", 1), terms=_count, adjust=_adjust),
)
register_checks(
    ops.SOFTMAX_BACKWARD,
    Checks(
        _draw_backward,
        _bound_backward,
        partial(_fixed, "softmax_backward", 2),
        terms=_count,
        adjust=_adjust,
    ),
)
