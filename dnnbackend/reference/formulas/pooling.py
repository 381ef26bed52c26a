"""Pooling, as a maximum or a sum over the window's positions."""

import functools
from types import SimpleNamespace

import numpy

from dnnbackend.ops.pooling import PoolingMode, PoolingProblem
from dnnbackend.reference.formulas.windows import pad, taps
from dnnbackend.runtime.dtypes import Array


def _window_elements(
    problem: PoolingProblem, x: Array, padding: float, beyond: float
) -> list[Array]:
    """What all windows hold at each of their positions. `beyond` lies past the padding."""
    pooling = problem.pooling
    overhang = tuple((0, step - 1 if pooling.ceil_mode else 0) for step in pooling.stride)
    padded = pad(pad(x, pooling.padding, padding), overhang, beyond)
    return [padded[met] for _, met in taps(pooling.window, problem.y.shape[2:], pooling.stride)]


def _divisors(problem: PoolingProblem, like: Array) -> Array:
    ones = numpy.ones((1, 1, *problem.x.shape[2:]), like.dtype)
    padding_counts = problem.pooling.mode == PoolingMode.AVERAGE_INCLUSIVE
    return functools.reduce(numpy.add, _window_elements(problem, ones, padding_counts, 0))


def pool(problem: PoolingProblem, given: SimpleNamespace) -> dict[str, Array]:
    if problem.pooling.mode == PoolingMode.MAX:
        elements = _window_elements(problem, given.x, -numpy.inf, -numpy.inf)
        return {"y": functools.reduce(numpy.maximum, elements)}
    total = functools.reduce(numpy.add, _window_elements(problem, given.x, 0, 0))
    return {"y": total / _divisors(problem, total)}
