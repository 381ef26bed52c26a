"""Checks of cross-entropy. Labels are out of range only in cases of non-finite data."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy

from dnnbackend.conformance.bounds.model import EXACT, Context, Errors, roundoff, sum_error
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.families import rows
from dnnbackend.conformance.families.softmax import (
    log_probability_error,
    masked,
    probability_error,
)
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import cross_entropy as ops
from dnnbackend.ops.cross_entropy import SMOOTHING, CrossEntropyProblem
from dnnbackend.reference.formulas.softmax import softmax
from dnnbackend.runtime.dtypes import Array, DType, accumulator, float64, int32, int64
from dnnbackend.runtime.spec import TensorSpec

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


# Cases


def _draw(kind: str, d: CaseBuilder) -> Case:
    shape = rows.stretched(d, d.image(0, 0, 2, 1, 3), 1)
    logits, places = d.tensor(shape), (shape[0], *shape[2:])
    labels = rows.row_major(d, places, int64 if d.has(str(int64)) else int32)
    ignore = d.pick(-100, -100, 0, 1, 255, 2**32)
    smoothing = d.pick(0.1, 0.5, 1.0) if d.has(SMOOTHING, 3) else 0.0
    if kind == "forward":
        return d.case(ops.cross_entropy(logits, labels, ignore, smoothing), rows.EVERY_DATA)
    dloss = rows.row_major(d, places, accumulator(d.dtype))
    problem = ops.cross_entropy_backward(logits, labels, dloss, ignore, smoothing)
    return d.case(problem, rows.EVERY_DATA)


def _fixed(kind: str, dtype: DType) -> Iterator[Case]:
    logits, dloss = TensorSpec((96, 40), dtype), TensorSpec((96,), accumulator(dtype))
    for label_dtype, smoothing in (int32, 0.0), (int64, 0.1):
        labels = TensorSpec((96,), label_dtype)
        if kind == "forward":
            problem = ops.cross_entropy(logits, labels, -100, smoothing)
        else:
            problem = ops.cross_entropy_backward(logits, labels, dloss, -100, smoothing)
        for data in Data.NORMAL, Data.NON_FINITE, Data.WIDE, Data.LARGE_MEAN:
            yield Case(problem, data=data)


def _adjust(case: Case, arrays: dict[str, Array], rng: numpy.random.Generator) -> None:
    problem: Any = case.problem
    classes, shape = _classes(problem), problem.labels.shape
    limits = numpy.iinfo(problem.labels.dtype)
    labels = rng.integers(0, classes, shape)
    if case.data == Data.NON_FINITE:
        logits = masked(arrays["logits"].astype(float64), 1, rng)
        rows.overwrite(arrays["logits"], problem.logits, logits)
        # An int64 label that is cut to 32 bits would turn 2**32 into a class.
        strays = numpy.minimum([-1, classes, problem.ignore - 1, limits.min, 2**32], limits.max)
        labels = numpy.where(rng.random(shape) < 0.25, rng.choice(strays, shape), labels)
    if problem.ignore <= limits.max:
        labels = numpy.where(rng.random(shape) < 0.2, problem.ignore, labels)
    rows.overwrite(arrays["labels"], problem.labels, labels)


# Bounds


def _classes(problem: CrossEntropyProblem) -> int:
    return problem.logits.shape[1]


def _loss_error(problem: CrossEntropyProblem, x: Array, logs: Array, is_label: Array) -> Any:
    classes, dtype = _classes(problem), problem.dtype
    errors = log_probability_error(logs, classes, dtype)
    error = numpy.where(is_label, errors, 0).sum(1)
    if problem.smoothing:  # the mean of the logs may be taken from the mean of the logits
        size = abs(x).mean(1) + abs(x.max(1)) + abs(logs).mean(1)
        error += problem.smoothing * (errors.mean(1) + sum_error(classes + 4, size, dtype))
    return error


def _bound(problem: CrossEntropyProblem, given: Context) -> Errors:
    logs, classes = softmax(given.logits, 1, log=True), _classes(problem)
    labels = given.labels[:, None].astype(int64)
    is_label = labels == rows.places(logs, 1)
    terms = numpy.exp(logs) + is_label + problem.smoothing / classes
    of_gradient = probability_error(logs, classes, problem.dtype)
    of_gradient += 4 * roundoff(accumulator(problem.dtype)) * terms
    if problem.kind == "backward":
        of_gradient *= abs(given.dloss[:, None])
    of_loss, ignored = _loss_error(problem, given.logits, logs, is_label), labels == problem.ignore
    return {
        "loss": numpy.where(ignored[:, 0], EXACT, of_loss),
        "gradient": numpy.where(ignored, EXACT, of_gradient),
    }


for _operation in ops.CROSS_ENTROPY, ops.CROSS_ENTROPY_BACKWARD:
    [_kind] = _operation.kinds
    register_checks(
        _operation,
        Checks(
            partial(_draw, _kind), _bound, partial(_fixed, _kind), terms=_classes, adjust=_adjust
        ),
    )
