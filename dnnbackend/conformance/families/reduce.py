"""Checks of reductions."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import attrs

from dnnbackend.conformance.bounds.model import EXACT, Context, Errors, roundoff, sum_error
from dnnbackend.conformance.bounds.sums import linear
from dnnbackend.conformance.case import Case, Data, typical_image
from dnnbackend.conformance.families import rows
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import reduce as ops
from dnnbackend.ops.reduce import ReduceOperation, ReduceProblem
from dnnbackend.runtime.dtypes import DType, accumulator
from dnnbackend.runtime.spec import TensorSpec

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


def _draw_forward(d: CaseBuilder) -> ReduceProblem:
    shape = () if d.sometimes(20) else rows.draw_shape(d)
    every = range(len(shape))
    axes = d.pick(every[-1:], every, every[2:], every[:1], *[[at for at in every if d.flag()]] * 3)
    if axes:
        shape = rows.stretched(d, shape, d.pick(*axes))
    is_over_nothing = any(shape[axis] == 0 for axis in axes)
    operation = d.pick("sum", "mean") if is_over_nothing else d.pick(*ReduceOperation)
    return ops.reduce(d.tensor(shape), operation, tuple(axes), d.flag())


def _backward(forward: ReduceProblem, y: TensorSpec, dy: TensorSpec) -> ReduceProblem:
    return ops.reduce_backward(forward.x, y, dy, forward.operation, forward.axes, forward.keepdims)


def _draw(d: CaseBuilder) -> Case:
    return d.case(_draw_forward(d), rows.EVERY_DATA)


def _draw_backward(d: CaseBuilder) -> Case:
    forward = _draw_forward(d)
    y, dy = d.tensor(forward.y.shape, writable=True), d.tensor(forward.y.shape)
    return d.case(_backward(forward, y, dy))


def _fixed(kind: str, dtype: DType) -> Iterator[Case]:
    image = typical_image(dtype)
    for x, operation, axes, kinds_of_data in (
        (image, "sum", (2, 3), (Data.NORMAL, Data.INTEGERS)),
        (image, "max", (1,), (Data.INTEGERS, Data.NON_FINITE, Data.LARGE_MEAN)),
        (image, "min", (3,), (Data.INTEGERS, Data.NON_FINITE, Data.LARGE_MEAN)),
        (TensorSpec((2, 2048), dtype), "mean", (1,), (Data.LARGE_MEAN,)),  # float16's sum overflows
    ):
        problem = ops.reduce(x, operation, axes, keepdims=False)
        if kind == "backward":
            problem = _backward(problem, problem.y, problem.y)
        yield from (Case(problem, data=data) for data in kinds_of_data)


def _count(problem: ReduceProblem) -> int:
    return max(problem.count, 1)


def _bound(problem: ReduceProblem, given: Context) -> Errors:
    if problem.selects:
        return {"y": EXACT}
    if problem.operation == ReduceOperation.SUM:
        return linear(problem, given)
    return {"y": sum_error(problem.count + 1, given.magnitudes(problem)["y"], problem.dtype)}


def _bound_backward(problem: ReduceProblem, given: Context) -> Errors:
    """A share of `dy` may be taken by a reciprocal, and that by `pow`."""
    if problem.operation == ReduceOperation.SUM:
        return {"dx": EXACT}
    return {"dx": 8 * roundoff(accumulator(problem.dtype)) * abs(given.oracle(problem)["dx"])}


register_checks(ops.REDUCE, Checks(_draw, _bound, partial(_fixed, "forward"), terms=_count))
register_checks(
    ops.REDUCE_BACKWARD,
    Checks(
        _draw_backward,
        _bound_backward,
        partial(_fixed, "backward"),
        terms=_count,
        forward=lambda problem: attrs.evolve(problem, kind="forward"),
    ),
)
