"""The fully connected layer."""

from types import SimpleNamespace

import numpy

from dnnbackend.ops.linear import LINEAR, LINEAR_BACKWARD, LINEAR_TRAINING, LinearProblem
from dnnbackend.reference.formulas.activation import apply, slope
from dnnbackend.reference.formulas.reduce import total
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array


def _as_matrix(problem: LinearProblem, values: Array) -> Array:
    return values.reshape(problem.rows, values.shape[-1])


def before_activation(problem: LinearProblem, given: SimpleNamespace) -> Array:
    product = (_as_matrix(problem, given.x) @ given.w.T).reshape(problem.y.shape)
    terms = (term for term in (given.bias, given.side_input) if term is not None)
    return numpy.asarray(sum(terms, product))


@register_formula(LINEAR)
@register_formula(LINEAR_TRAINING)
def forward(problem: LinearProblem, given: SimpleNamespace) -> dict[str, Array]:
    values = before_activation(problem, given)
    results = {"y": apply(problem.activation, values), "total": values}
    return {name: results[name] for name in problem.output_names}


@register_formula(LINEAR_BACKWARD)
def backward(problem: LinearProblem, given: SimpleNamespace) -> dict[str, Array]:
    dtotal = given.dy
    if problem.activation:
        values = before_activation(problem, given) if given.total is None else given.total
        dtotal = dtotal * slope(problem.activation, values)
    rows = _as_matrix(problem, dtotal)
    results = {
        "dx": (rows @ given.w).reshape(problem.x.shape),
        "dw": rows.T @ _as_matrix(problem, given.x),
        "dbias": total(rows, 0)[0],
        "dside": dtotal,
    }
    return {name: results[name] for name in problem.output_names}
