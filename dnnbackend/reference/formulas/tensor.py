"""The small tensor operations."""

from types import SimpleNamespace

import numpy

from dnnbackend.ops.bias import CONVOLVE_BACKWARD_BIAS, BiasGradientProblem
from dnnbackend.ops.composite import (
    BIAS_ADD,
    CONCATENATE,
    PAD,
    SLICE,
    BiasAddProblem,
    BorderProblem,
    ConcatenateProblem,
)
from dnnbackend.ops.matmul import MATMUL, MatmulProblem
from dnnbackend.ops.tensor import (
    ELEMENTWISE,
    FILL,
    TRANSFORM,
    ElementwiseProblem,
    FillProblem,
    TransformProblem,
)
from dnnbackend.ops.window import interior
from dnnbackend.reference.formulas import windows
from dnnbackend.reference.formulas.batch_norm import over_batch
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array

OPERATIONS: dict[str, numpy.ufunc] = {
    "add": numpy.add,
    "multiply": numpy.multiply,
    "min": numpy.minimum,
    "max": numpy.maximum,
}


@register_formula(ELEMENTWISE)
def elementwise(problem: ElementwiseProblem, given: SimpleNamespace) -> dict[str, Array]:
    a = given.a if given.a_scale == 1 else given.a_scale * given.a
    b = given.b if given.b_scale == 1 else given.b_scale * given.b
    return {"y": numpy.asarray(OPERATIONS[problem.operation](a, b))}


@register_formula(TRANSFORM)
def transform(problem: TransformProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": numpy.asarray(given.x if given.scale == 1 else given.scale * given.x)}


@register_formula(FILL)
def fill(problem: FillProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": numpy.full(problem.y.shape, given.value)}


@register_formula(BIAS_ADD)
def bias_add(problem: BiasAddProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": given.x + over_batch(given.bias, given.x)}


@register_formula(CONVOLVE_BACKWARD_BIAS)
def bias_gradient(problem: BiasGradientProblem, given: SimpleNamespace) -> dict[str, Array]:
    db = given.dy.sum((0, *range(2, given.dy.ndim)), dtype=numpy.float64)
    return {"db": given.db + db if problem.accumulate else db}


@register_formula(MATMUL)
def matmul(problem: MatmulProblem, given: SimpleNamespace) -> dict[str, Array]:
    y = given.a @ given.b
    return {"y": given.y + y if problem.accumulate else y}


@register_formula(CONCATENATE)
def concatenate(problem: ConcatenateProblem, given: SimpleNamespace) -> dict[str, Array]:
    parts = [getattr(given, name) for name in problem.input_names]
    return {"y": numpy.concatenate(parts, problem.axis)}


@register_formula(PAD)
def pad(problem: BorderProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": windows.pad(given.x, problem.amounts, given.value)}


@register_formula(SLICE)
def slice_(problem: BorderProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": given.x[interior(problem.y.shape[2:], problem.amounts)]}
