"""The standard normal distribution. NumPy has no error function."""

import functools
import math
from typing import Any

import numpy

from dnnbackend.runtime.dtypes import Array, float32, float64

_FLOAT32_REACH = 15  # beyond it, the tail underflows
_SQUEEZE = 0.3  # t = 1 / (1 + _SQUEEZE * |x|) makes the tail nearly a polynomial times the density


def density(x: Array) -> Any:
    return numpy.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def cdf(x: Array) -> Array:
    """The share of the distribution below `x`. It keeps its digits in the lower tail."""
    if x.dtype == float32:
        return _fitted_cdf(x)
    doubled = map(math.erfc, (x.ravel() / -math.sqrt(2)).tolist())
    return numpy.asarray(numpy.fromiter(doubled, float64, x.size).reshape(x.shape) / 2)


@functools.cache
def _tail_coefficients() -> list[float]:
    """Of the polynomial in t that is `tail / (t * density)`, highest first."""
    x = numpy.linspace(0, math.sqrt(_FLOAT32_REACH), 200) ** 2
    t = 1 / (1 + _SQUEEZE * x)
    return [float(each) for each in numpy.polyfit(t, cdf(-x) / (t * density(x)), 9)]


def _fitted_cdf(x: Array) -> Array:
    """Good to float32's precision, and much faster than a Python call for each element."""
    t, tail = 1 / (1 + _SQUEEZE * abs(x)), numpy.zeros_like(x)
    for coefficient in _tail_coefficients():
        tail += coefficient
        tail *= t
    tail *= density(x)
    return numpy.asarray(abs((x > 0) - tail))
