"""Checks of the fully connected layer."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy

from dnnbackend.conformance.bounds import sums
from dnnbackend.conformance.bounds.model import UNDECIDED, Context, Errors, rounding, sum_error
from dnnbackend.conformance.case import FINITE, Case, Data
from dnnbackend.conformance.families.layer import forward_bound, total_gradient
from dnnbackend.conformance.families.matmul import draw_matrix, draw_sizes
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import linear as ops
from dnnbackend.ops.features import Feature
from dnnbackend.ops.linear import LinearProblem
from dnnbackend.ops.matmul import matmul
from dnnbackend.reference.formulas.linear import before_activation
from dnnbackend.runtime.dtypes import Array, DType
from dnnbackend.runtime.spec import TensorSpec

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder

# Cases


def _in_kind(kind: str, forward: LinearProblem, dy: TensorSpec, keeps: bool) -> LinearProblem:
    x, w, activation = forward.x, forward.w, forward.activation
    addends = forward.bias, forward.side_input
    if kind == "backward":
        reserve = forward.y if keeps and activation else None
        return ops.linear_backward(x, w, dy, *addends, reserve, activation)
    return ops.linear_training(x, w, *addends, activation) if kind == "training" else forward


def _draw(kind: str, d: CaseBuilder) -> Case:
    batch, rows, inputs, outputs = draw_sizes(d)
    leading = [] if d.sometimes(10) else [*batch, rows]
    x, w = draw_matrix(d, [*leading, inputs]), draw_matrix(d, [outputs, inputs])
    bias = d.parameter([outputs]) if d.has(Feature.BIAS) else None
    side = d.parameter([*leading, outputs]) if d.has(Feature.SIDE_INPUT) else None
    forward = ops.linear(x, w, bias, side, d.activation())
    problem = _in_kind(kind, forward, draw_matrix(d, [*leading, outputs]), d.flag())
    return d.case(problem, FINITE)


def _fixed(kind: str, dtype: DType) -> Iterator[Case]:
    spec = partial(TensorSpec, dtype=dtype)
    x, w, bias, y = spec((2, 8, 16)), spec((24, 16)), spec((24,)), spec((2, 8, 24))
    for side, activation, data in (
        (None, None, Data.NORMAL),
        (y, "relu", Data.INTEGERS),
        (None, "relu", Data.NON_FINITE),
        (y, "gelu", Data.NORMAL),
    ):
        yield Case(_in_kind(kind, ops.linear(x, w, bias, side, activation), y, True), data=data)


def _terms(problem: LinearProblem) -> int:
    outputs, inputs = problem.w.shape
    return max(problem.rows, outputs, inputs + 2) if problem.kind == "backward" else inputs + 2


def _training(problem: LinearProblem) -> LinearProblem:
    operands = problem.x, problem.w, problem.bias, problem.side_input
    return ops.linear_training(*operands, problem.activation)


# Bounds


def _total(problem: LinearProblem, given: Context) -> tuple[Array, Any]:
    """The product, and its sum with one addend, may each be rounded."""
    plain = ops.linear(problem.x, problem.w, problem.bias, problem.side_input, None)
    error, partial_sum = sums.linear(plain, given)["y"], given.x @ given.w.T
    for addend in given.bias, given.side_input:
        if addend is not None:
            error = error + rounding(partial_sum, problem.dtype)
            partial_sum = partial_sum + addend
    return before_activation(problem, given), error


def _bound_backward(problem: LinearProblem, given: Context) -> Errors:
    dtype, activation = problem.dtype, problem.activation
    dtotal, error, rounded, is_wild = total_gradient(_total, problem, given)
    rows, of_rows, wild, x = (
        each.reshape(problem.rows, each.shape[-1]) for each in (dtotal, rounded, is_wild, given.x)
    )

    def product(a: Array, of_a: Array, wild: Array, b: Array) -> Array:
        step = matmul(TensorSpec(a.shape, dtype), TensorSpec(b.shape, dtype))
        exact = given.exact and not activation
        own = sums.linear(step, Context(a=a, b=b, traits=given.traits, exact=exact))["y"]
        return numpy.where(wild.any(1, keepdims=True), UNDECIDED, own + of_a @ abs(b))

    of_bias = of_rows.sum(0) + sum_error(problem.rows, abs(rows).sum(0), dtype)
    return {
        "dx": product(rows, of_rows, wild, given.w).reshape(problem.x.shape),
        "dw": product(rows.T, of_rows.T, wild.T, x),
        "dbias": numpy.where(wild.any(0), UNDECIDED, of_bias),
        "dside": numpy.where(numpy.isnan(error), UNDECIDED, error),
    }


def _checks(kind: str, bound: Any, **more: Any) -> Checks:
    draw, fixed = partial(_draw, kind), partial(_fixed, kind)
    return Checks(draw, bound, fixed, terms=_terms, infinities=False, **more)


register_checks(ops.LINEAR, _checks("forward", partial(forward_bound, _total)))
register_checks(ops.LINEAR_TRAINING, _checks("training", partial(forward_bound, _total)))
register_checks(ops.LINEAR_BACKWARD, _checks("backward", _bound_backward, forward=_training))
