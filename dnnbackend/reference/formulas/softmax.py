"""Softmax."""

from types import SimpleNamespace

import numpy

from dnnbackend.ops.softmax import SOFTMAX, SOFTMAX_BACKWARD, SoftmaxProblem
from dnnbackend.reference.formulas.reduce import total
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array


def softmax(x: Array, axis: int, log: bool = False) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    powers = numpy.exp(shifted)
    divisor = total(powers, axis)
    return numpy.asarray(shifted - numpy.log(divisor) if log else powers / divisor)


@register_formula(SOFTMAX)
def forward(problem: SoftmaxProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": softmax(given.x, problem.axis, problem.log)}


@register_formula(SOFTMAX_BACKWARD)
def backward(problem: SoftmaxProblem, given: SimpleNamespace) -> dict[str, Array]:
    y, dy = given.y, given.dy
    if problem.log:
        return {"dx": dy - numpy.exp(y) * total(dy, problem.axis)}
    return {"dx": y * (dy - total(dy * y, problem.axis))}
