"""Compares a result with the oracle's, element by element."""

from typing import Any

import numpy

from dnnbackend.conformance.bounds.model import UNDECIDED, roundoff
from dnnbackend.runtime.dtypes import FLOATS, Array, bool_, float64, store, uint8


class WrongValue(AssertionError):
    """A result is outside its bound. Unlike a stray write, this can be a declared deviation."""


def _rounded(values: Any, like: Array) -> Array:
    result = numpy.empty_like(like)
    store(result, numpy.asarray(values))
    return result


def compare(name: str, got: Array, expected: Array, bound: Array) -> float:
    """Compares the result `got`, named `name`, with the oracle's, within a bound for each element.

    Returns:
        The worst error as a fraction of its bound.

    Raises:
        AssertionError: That fraction is over 1. It names the worst element.
    """
    with numpy.errstate(all="ignore"):
        # A bool is read as a byte, so that one that is neither 0 nor 1 is wrong.
        stored = got.view(uint8) if got.dtype == bool_ else got
        wide = stored.astype(float64)
        # A result that saturated or overflowed is right if a value within the bound would too.
        low, high = _rounded(expected - bound, got), _rounded(expected + bound, got)
        same = (stored == _rounded(expected, got)) | (numpy.isnan(wide) & numpy.isnan(expected))
        ratio = numpy.where(same, 0, abs(wide - expected) / bound)
        reachable = (low <= wide) & (wide <= high) & ((got.dtype not in FLOATS) | numpy.isinf(wide))
        reachable &= bound != 0  # only `same` tells int64 values apart beyond 2**53
        undecided = (bound == UNDECIDED) | (numpy.isinf(bound) & ~numpy.isinf(expected))
        ratio = numpy.where(
            reachable | undecided, 0, numpy.where(numpy.isnan(ratio), numpy.inf, ratio)
        )
    worst = float(ratio.max(initial=0))
    if worst > 1:
        at = tuple(int(i) for i in numpy.unravel_index(ratio.argmax(), ratio.shape))
        raise WrongValue(
            f"{name}{list(at)} is {stored[at].item()}, not {expected[at]} within {bound[at]:.3g}; "
            f"{(ratio > 1).sum()} of {ratio.size} elements are wrong"
        )
    return worst


def check_scale(name: str, got: Array, expected: Array, bound: Array) -> None:
    """Catches a wrong overall factor, which a wide bound for each element would let through."""
    with numpy.errstate(all="ignore"):
        norm = numpy.sqrt((expected**2).sum())
        drift = ((got.astype(float64) - expected) * expected).sum() / norm**2
        allowance = 2 * roundoff(got.dtype) + 2 * bound.max(initial=0) / norm
    if abs(drift) > allowance:
        raise WrongValue(f"{name} is {1 + drift:.4f} times the right answer, taken as a whole")
