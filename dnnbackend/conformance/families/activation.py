"""Checks of the activation functions. Families that fuse one use its bounds too."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
import ml_dtypes
import numpy

from dnnbackend.conformance.bounds.model import UNDECIDED, Context, Errors, roundoff
from dnnbackend.conformance.case import Case, Data, typical_image
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import activation as ops
from dnnbackend.ops.activation import MODE_FEATURES, Activation, ActivationProblem
from dnnbackend.reference.formulas.activation import apply, slope
from dnnbackend.runtime.dtypes import Array, DType, accumulator, float32
from dnnbackend.support.describing import describe

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder

# These are x times a gate. Kernels may compute the gate as (1 + erf) / 2 or the like, whose error
# is relative to 1. Each is listed with the points where it or its slope turns back.
_GATED = {
    "gelu": (-1.41421, -0.75179, 1.41421),
    "gelu_tanh": (-1.41850, -0.75246, 1.41850),
    "silu": (-2.39936, -1.27846, 2.39936),
    "mish": (-2.25638, -1.19243, 1.49057),
    "hard_swish": (math.nextafter(-3, 0), -1.5, math.nextafter(3, 0)),
}
# For data of 16 bits or fewer, these may use a GPU's approximate instructions, or a fit.
_APPROXIMATED = "gelu", "gelu_tanh", "silu", "mish", "exp", "log"
_APPROXIMATION = 2**-16  # a thirty-second of float16's roundoff


def total_activation(d: CaseBuilder) -> Activation | None:
    """One that is defined everywhere, for a norm: a root's NaN would spread through its sums."""
    activation = d.activation()
    if activation and activation.mode in ("log", "sqrt", "exp"):  # so would exp's overflow
        return Activation("silu")
    return (
        attrs.evolve(activation, gamma=2.0) if activation and activation.gamma % 1 else activation
    )


def _draw(d: CaseBuilder) -> Case:
    return d.case(ops.activate(d.tensor(d.any_shape()), d.any_activation()))


def _draw_backward(d: CaseBuilder) -> Case:
    shape = d.any_shape()
    x, y, dy = d.tensor(shape), d.tensor(shape, writable=True), d.tensor(shape)
    return d.case(ops.activate_backward(x, y, dy, d.any_activation()))


def _fixed(operation: str, operands: int, dtype: DType) -> Iterator[Case]:
    stated = partial(describe, operation, *[typical_image(dtype)] * operands)
    for data in Data.NORMAL, Data.INTEGERS, Data.NON_FINITE:
        yield Case(stated("relu"), data=data)
    if dtype == float32:  # the type in which a wrong formula shows best
        yield from (Case(stated(mode), data=Data.WIDE) for mode in sorted(MODE_FEATURES))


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
    low, high = x - error, x + error
    turns = (numpy.clip(turn, low, high) for turn in _GATED.get(activation.mode, ()))
    moves = [abs(function(activation, point) - exact) for point in (low, high, *turns)]
    moved = numpy.max(moves, axis=0)
    if activation.mode == "power":  # near a base of 0, the side decides between NaN and a number
        base = activation.alpha + activation.beta * x
        moved = numpy.where(abs(base) <= abs(activation.beta) * error, numpy.inf, moved)
    return moved


def _may_leave_domain(activation: Activation, x: Array, error: Any) -> Any:
    """Where the error of `x` decides between NaN, an infinity and a number."""
    if activation.mode == "power" and activation.beta and activation.gamma % 1:
        x = x + activation.alpha / activation.beta
    elif activation.mode not in ("log", "sqrt"):
        return False
    return (abs(x) < error) & numpy.isfinite(error)


def _approximation(activation: Activation, exact: Any, dtype: DType) -> Any:
    """The further error that narrow data allows. Those instructions also flush subnormals."""
    if dtype.itemsize > 2 or activation.mode not in _APPROXIMATED:
        return 0
    return _APPROXIMATION * abs(exact) + float(ml_dtypes.finfo("float32").smallest_normal)


def through(activation: Activation, x: Array, error: Any, dtype: DType) -> Any:
    """The error after an activation, whose input `x` is off by up to `error`."""
    unit = roundoff(accumulator(dtype))
    moved = _movement(apply, activation, x, error, unit)
    if activation.mode in ("identity", "relu", "relu6", "abs"):
        return moved
    # Kernels compute these as exp(x) - 1 and log(1 + exp(x)), whose error is relative to 1.
    floors = {"elu": abs(activation.alpha), "softplus": 1, "sigmoid": 1, "hard_sigmoid": 1}
    floor = abs(x) if activation.mode in _GATED else floors.get(activation.mode, 0)
    exact = apply(activation, x)
    total = moved + 8 * unit * (abs(exact) + floor) + _approximation(activation, exact, dtype)
    return numpy.where(_may_leave_domain(activation, x, error), UNDECIDED, total)


def slope_error(activation: Activation, x: Array, error: Any, dtype: DType) -> Any:
    """The error of an activation's slope, where `x` is off by up to `error`."""
    unit, exact = roundoff(accumulator(dtype)), slope(activation, x)
    moved = _movement(slope, activation, x, error, unit)
    # These slopes may be worked out from y, which is rounded to the operands' type.
    from_y = {"sigmoid": 1, "tanh": activation.alpha * activation.beta, "elu": activation.alpha}
    floor = 4 * roundoff(dtype) * abs(from_y.get(activation.mode, 0))
    if activation.mode in _GATED:  # the slope is gate + x * gate', and the two terms can cancel
        floor = 4 * unit * (2 + abs(x)) + _approximation(activation, 0.25, dtype)
    return moved + 16 * unit * abs(exact) + floor + _approximation(activation, exact, dtype)


def _bound(problem: ActivationProblem, given: Context) -> Errors:
    return {"y": through(problem.activation, given.x, 0, problem.dtype)}


def _bound_backward(problem: ActivationProblem, given: Context) -> Errors:
    return {"dx": abs(given.dy) * slope_error(problem.activation, given.x, 0, problem.dtype)}


register_checks(ops.ACTIVATE, Checks(_draw, _bound, partial(_fixed, "activate", 1)))
register_checks(
    ops.ACTIVATE_BACKWARD,
    Checks(
        _draw_backward,
        _bound_backward,
        partial(_fixed, "activate_backward", 3),
        forward=lambda problem: attrs.evolve(problem, kind="forward"),
    ),
)
