"""The activation functions."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy

from dnnbackend.ops.activation import ACTIVATE, ACTIVATE_BACKWARD, Activation, ActivationProblem
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array

_FUNCTIONS: dict[str, Callable[[Array, Activation], Array]] = {
    "identity": lambda x, f: x,
    "sigmoid": lambda x, f: 1 / (1 + numpy.exp(-x)),
    "tanh": lambda x, f: f.beta * numpy.tanh(f.alpha * x),
    "relu": lambda x, f: numpy.maximum(x, 0),
    "relu6": lambda x, f: numpy.clip(x, 0, 6),
    "clipped_relu": lambda x, f: numpy.clip(x, 0, f.alpha),
    "band_pass": lambda x, f: numpy.clip(x, -f.alpha, f.alpha),
    "leaky_relu": lambda x, f: numpy.where(x > 0, x, f.alpha * x),
    "elu": lambda x, f: numpy.where(x > 0, x, f.alpha * numpy.expm1(x)),
    "softplus": lambda x, f: numpy.logaddexp(x, 0),
    "abs": lambda x, f: numpy.abs(x),
    # numpy.power takes a square root for 0.5, which differs from pow at -inf.
    "power": lambda x, f: numpy.float_power(f.alpha + f.beta * x, f.gamma),
}

_SLOPES: dict[str, Callable[[Array, Activation], Any]] = {
    "identity": lambda x, f: 1,
    "sigmoid": lambda x, f: 0.25 / numpy.cosh(x / 2) ** 2,
    "tanh": lambda x, f: f.alpha * f.beta / numpy.cosh(f.alpha * x) ** 2,
    "relu": lambda x, f: x > 0,
    "relu6": lambda x, f: (x > 0) & (x < 6),
    "clipped_relu": lambda x, f: (x > 0) & (x < f.alpha),
    "band_pass": lambda x, f: abs(x) < f.alpha,
    "leaky_relu": lambda x, f: numpy.where(x > 0, 1, f.alpha),
    "elu": lambda x, f: numpy.where(x > 0, 1, f.alpha * numpy.exp(x)),
    "softplus": lambda x, f: 1 / (1 + numpy.exp(-x)),
    "abs": lambda x, f: numpy.sign(x),
    "power": lambda x, f: f.gamma and f.beta * f.gamma * (f.alpha + f.beta * x) ** (f.gamma - 1),
}


def apply(activation: Activation, x: Array) -> Array:
    return numpy.asarray(_FUNCTIONS[activation.mode](x, activation))


@register_formula(ACTIVATE)
def activate(problem: ActivationProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": apply(problem.activation, given.x)}


def slope(activation: Activation, x: Array) -> Array:
    """The derivative. At a kink it is 0, but for leaky_relu and elu that of the left side."""
    return numpy.where(numpy.isnan(x), x, _SLOPES[activation.mode](x, activation)).astype(x.dtype)


@register_formula(ACTIVATE_BACKWARD)
def activate_backward(problem: ActivationProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"dx": numpy.asarray(given.dy * slope(problem.activation, given.x))}
