"""The small tensor operations."""

from types import SimpleNamespace
from typing import Any

import numpy

from dnnbackend.ops.bias import CONVOLVE_BACKWARD_BIAS, BiasGradientProblem
from dnnbackend.ops.composite import (
    BIAS_ADD,
    CONCATENATE,
    BiasAddProblem,
    ConcatenateProblem,
)
from dnnbackend.ops.elementwise_backward import ELEMENTWISE_BACKWARD, ElementwiseBackwardProblem
from dnnbackend.ops.matmul import MATMUL, MatmulProblem
from dnnbackend.ops.tensor import (
    ELEMENTWISE,
    FILL,
    TRANSFORM,
    ElementwiseProblem,
    FillProblem,
    TransformProblem,
)
from dnnbackend.reference.formulas.batch_norm import over_batch
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import Shape

OPERATIONS: dict[str, numpy.ufunc] = {
    "add": numpy.add,
    "multiply": numpy.multiply,
    "min": numpy.minimum,
    "max": numpy.maximum,
    "subtract": numpy.subtract,
    "divide": numpy.divide,
}


def scaled_pair(given: SimpleNamespace) -> tuple[Any, Any]:
    """The operands of an elementwise operation, times their scales. Either may be the number."""
    pairs = (given.a, given.a_scale), (given.b, given.b_scale)
    a, b = (given.number if x is None else x if scale == 1 else scale * x for x, scale in pairs)
    return a, b


@register_formula(ELEMENTWISE)
def elementwise(problem: ElementwiseProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": numpy.asarray(OPERATIONS[problem.operation](*scaled_pair(given)))}


def pair_gradients(operation: str, a: Any, b: Any, dy: Array) -> tuple[Array, Array]:
    """The gradients of the scaled operands, before any sum."""
    match operation:
        case "add":
            return dy, dy
        case "subtract":
            return dy, -dy
        case "multiply":
            return dy * b, dy * a
        case "divide":
            return dy / b, -dy * (numpy.divide(a, b) / b)
    a_loses, b_loses = (a < b, b < a) if operation == "max" else (a > b, b > a)
    share = numpy.where(a == b, dy / 2, dy)
    return numpy.where(a_loses, 0, share), numpy.where(b_loses, 0, share)


def summed_to(terms: Array, shape: Shape) -> Array:
    """Sums over the axes along which `shape` broadcasts to that of the terms."""
    aligned = (1,) * (terms.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(aligned) if size != terms.shape[axis])
    return numpy.reshape(terms.sum(axes, dtype=numpy.float64) if axes else terms, shape)


@register_formula(ELEMENTWISE_BACKWARD)
def elementwise_backward(
    problem: ElementwiseBackwardProblem, given: SimpleNamespace
) -> dict[str, Array]:
    da, db = pair_gradients(problem.operation, *scaled_pair(given), given.dy)
    terms = {"da": given.a_scale * da, "db": given.b_scale * db}
    return {n: summed_to(terms[n], problem.operands[n].shape) for n in problem.output_names}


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
