"""Reductions."""

from types import SimpleNamespace

import numpy

from dnnbackend.ops.reduce import REDUCE, REDUCE_BACKWARD, ReduceOperation, ReduceProblem
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array


def total(values: Array, axes: int | tuple[int, ...]) -> Array:
    """The sum over some axes, which it keeps. It adds in a wider type, since sums can be long."""
    wider = numpy.longdouble if values.dtype == numpy.float64 else numpy.float64
    return numpy.asarray(values.sum(axes, dtype=wider, keepdims=True), values.dtype)


@register_formula(REDUCE)
def forward(problem: ReduceProblem, given: SimpleNamespace) -> dict[str, Array]:
    match problem.operation:
        case ReduceOperation.SUM:
            y = total(given.x, problem.axes)
        case ReduceOperation.MEAN:
            y = total(given.x, problem.axes) / problem.count
        case ReduceOperation.MAX:
            y = given.x.max(problem.axes)
        case ReduceOperation.MIN:
            y = given.x.min(problem.axes)
    return {"y": y.reshape(problem.y.shape)}


@register_formula(REDUCE_BACKWARD)
def backward(problem: ReduceProblem, given: SimpleNamespace) -> dict[str, Array]:
    dy = given.dy.reshape(problem.kept_shape)
    if problem.selects:
        chosen = numpy.asarray(given.x == given.y.reshape(problem.kept_shape), dy.dtype)
        return {"dx": dy / total(chosen, problem.axes) * chosen}
    share = dy / problem.count if problem.operation == ReduceOperation.MEAN else dy
    return {"dx": numpy.broadcast_to(share, problem.x.shape)}
