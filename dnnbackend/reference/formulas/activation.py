"""The activation functions."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy

from dnnbackend.ops.activation import ACTIVATE, ACTIVATE_BACKWARD, Activation, ActivationProblem
from dnnbackend.reference.formulas import normal
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array

_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + numpy.exp(-x))


def _sigmoid_slope(x: Array) -> Any:
    return 0.25 / numpy.cosh(x / 2) ** 2


def _gelu_logit(x: Array) -> Any:
    """`(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, which does not cancel below zero. This is 2u."""
    return x * (_GELU_LINEAR + _GELU_CUBIC * x * x)


def _gelu_tanh_slope(x: Array) -> Any:
    logit = _gelu_logit(x)
    term = x * _sigmoid_slope(logit)
    return _sigmoid(logit) + _GELU_LINEAR * term + 3 * _GELU_CUBIC * term * x * x


def _hard_sigmoid(x: Array) -> Any:
    return numpy.clip(x + 3, 0, 6) / 6


def _mish_slope(x: Array) -> Any:
    softplus = numpy.logaddexp(x, 0)
    return numpy.tanh(softplus) + x * _sigmoid(x) / numpy.cosh(softplus) ** 2


_FUNCTIONS: dict[str, Callable[[Array, Activation], Array]] = {
    "identity": lambda x, f: x,
    "sigmoid": lambda x, f: _sigmoid(x),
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
    "gelu": lambda x, f: x * normal.cdf(x),
    "gelu_tanh": lambda x, f: x * _sigmoid(_gelu_logit(x)),
    "silu": lambda x, f: x * _sigmoid(x),
    "hard_sigmoid": lambda x, f: _hard_sigmoid(x),
    "hard_swish": lambda x, f: x * _hard_sigmoid(x),
    "mish": lambda x, f: x * numpy.tanh(numpy.logaddexp(x, 0)),
    "exp": lambda x, f: numpy.exp(x),
    "log": lambda x, f: numpy.log(x),
    "sqrt": lambda x, f: numpy.sqrt(x),
}

_SLOPES: dict[str, Callable[[Array, Activation], Any]] = {
    "identity": lambda x, f: 1,
    "sigmoid": lambda x, f: _sigmoid_slope(x),
    "tanh": lambda x, f: f.alpha * f.beta / numpy.cosh(f.alpha * x) ** 2,
    "relu": lambda x, f: x > 0,
    "relu6": lambda x, f: (x > 0) & (x < 6),
    "clipped_relu": lambda x, f: (x > 0) & (x < f.alpha),
    "band_pass": lambda x, f: abs(x) < f.alpha,
    "leaky_relu": lambda x, f: numpy.where(x > 0, 1, f.alpha),
    "elu": lambda x, f: numpy.where(x > 0, 1, f.alpha * numpy.exp(x)),
    "softplus": lambda x, f: _sigmoid(x),
    "abs": lambda x, f: numpy.sign(x),
    "power": lambda x, f: f.gamma and f.beta * f.gamma * (f.alpha + f.beta * x) ** (f.gamma - 1),
    "gelu": lambda x, f: normal.cdf(x) + x * normal.density(x),
    "gelu_tanh": lambda x, f: _gelu_tanh_slope(x),
    "silu": lambda x, f: _sigmoid(x) + x * _sigmoid_slope(x),
    "hard_sigmoid": lambda x, f: (abs(x) < 3) / 6,
    "hard_swish": lambda x, f: numpy.where(abs(x) < 3, x / 3 + 0.5, x > 0),
    "mish": lambda x, f: _mish_slope(x),
    "exp": lambda x, f: numpy.exp(x),
    "log": lambda x, f: 1 / x,
    "sqrt": lambda x, f: 0.5 / numpy.sqrt(x),
}


def apply(activation: Activation, x: Array) -> Array:
    return numpy.asarray(_FUNCTIONS[activation.mode](x, activation))


@register_formula(ACTIVATE)
def activate(problem: ActivationProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": apply(problem.activation, given.x)}


def slope(activation: Activation, x: Array) -> Array:
    """The derivative. At a kink it is PyTorch's; see docs/operations.md."""
    return numpy.where(numpy.isnan(x), x, _SLOPES[activation.mode](x, activation)).astype(x.dtype)


@register_formula(ACTIVATE_BACKWARD)
def activate_backward(problem: ActivationProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"dx": numpy.asarray(given.dy * slope(problem.activation, given.x))}
