"""Bounds for operations that treat each element alone."""

from collections.abc import Callable
from typing import Any

import numpy

from dnnbackend.conformance.bounds.model import EXACT, Context, Errors, rounding, roundoff
from dnnbackend.ops.activation import Activation, ActivationProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.reference.formulas.activation import apply, slope
from dnnbackend.runtime.dtypes import Array, DType, accumulator


def _movement(
    function: Callable[[Activation, Array], Array],
    activation: Activation,
    x: Array,
    error: Any,
    unit: float,
) -> Any:
    """How far an activation or its slope can move when `x` does, by up to `error`."""
    if activation.mode == "power":
        error = error + 4 * unit * (abs(x) + abs(activation.alpha / (activation.beta or 1)))
    exact = function(activation, x)
    moved = numpy.maximum(
        *(abs(function(activation, x + side * error) - exact) for side in (-1, 1))
    )
    if activation.mode == "power":  # near a base of 0, the side decides between NaN and a number
        base = activation.alpha + activation.beta * x
        moved = numpy.where(abs(base) <= abs(activation.beta) * error, numpy.inf, moved)
    return moved


def through(activation: Activation, x: Array, error: Any, dtype: DType) -> Any:
    """The error after an activation, whose input `x` is off by up to `error`."""
    unit = roundoff(accumulator(dtype))
    moved = _movement(apply, activation, x, error, unit)
    if activation.mode in ("identity", "relu", "relu6", "abs"):
        return moved
    # Kernels compute these as exp(x) - 1 and log(1 + exp(x)), whose error is relative to 1.
    floor = {"elu": abs(activation.alpha), "softplus": 1, "sigmoid": 1}.get(activation.mode, 0)
    return moved + 8 * unit * (abs(apply(activation, x)) + floor)


def activate(problem: Any, given: Context) -> Errors:
    return {"y": through(problem.activation, given.x, 0, problem.dtype)}


def elementwise(problem: Problem, given: Context) -> Errors:
    a, b = abs(given.a_scale * given.a), abs(given.b_scale * given.b)
    return {"y": 4 * roundoff(accumulator(problem.dtype)) * (a + b + a * b)}


def transform(problem: Problem, given: Context) -> Errors:
    computed = accumulator(*(spec.dtype for spec in problem.operands.values()))
    return {"y": 2 * rounding(given.scale * given.x, computed) * (given.scale != 1)}


def slope_error(activation: Activation, x: Array, error: Any, dtype: DType) -> Any:
    """The error of an activation's slope, where `x` is off by up to `error`."""
    unit, exact = roundoff(accumulator(dtype)), slope(activation, x)
    moved = _movement(slope, activation, x, error, unit)
    # These slopes may be worked out from y, which is rounded to the operands' type.
    from_y = {"sigmoid": 1, "tanh": activation.alpha * activation.beta, "elu": activation.alpha}
    floor = 4 * roundoff(dtype) * abs(from_y.get(activation.mode, 0))
    return moved + 16 * unit * abs(exact) + floor


def activate_backward(problem: ActivationProblem, given: Context) -> Errors:
    return {"dx": abs(given.dy) * slope_error(problem.activation, given.x, 0, problem.dtype)}


def rounded_once(problem: Problem, given: Context) -> Errors:
    return {"y": 0}


def copied(problem: Problem, given: Context) -> Errors:
    return {"y": EXACT}
