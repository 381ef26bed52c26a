"""The small tensor operations."""

from types import SimpleNamespace

import numpy

from dnnbackend.ops.tensor import ElementwiseProblem, FillProblem, TransformProblem
from dnnbackend.runtime.dtypes import Array

_OPERATIONS: dict[str, numpy.ufunc] = {
    "add": numpy.add,
    "multiply": numpy.multiply,
    "min": numpy.minimum,
    "max": numpy.maximum,
}


def elementwise(problem: ElementwiseProblem, given: SimpleNamespace) -> dict[str, Array]:
    a = given.a if given.a_scale == 1 else given.a_scale * given.a
    b = given.b if given.b_scale == 1 else given.b_scale * given.b
    return {"y": numpy.asarray(_OPERATIONS[problem.operation](a, b))}


def transform(problem: TransformProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": numpy.asarray(given.scale * given.x)}


def fill(problem: FillProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": numpy.full(problem.y.shape, given.value)}
