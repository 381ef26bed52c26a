"""Pooling, as a maximum or a sum over the window's positions."""

import functools
import math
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


def _window_positions(problem: PoolingProblem) -> list[Array]:
    """Like the elements, their row-major positions in x; -1 in the padding."""
    sizes = problem.x.shape[2:]
    return _window_elements(problem, numpy.arange(math.prod(sizes)).reshape(1, 1, *sizes), -1, -1)


def _first_maxima(problem: PoolingProblem, x: Array, y: Array) -> Array:
    indices = numpy.full(y.shape, -1, numpy.int32)
    elements = _window_elements(problem, x, -numpy.inf, -numpy.inf)
    for element, position in zip(elements, _window_positions(problem), strict=True):
        is_first = (indices < 0) & ((element == y) | numpy.isnan(element))
        numpy.copyto(indices, position, "same_kind", where=is_first)
    return indices


def pool_training(problem: PoolingProblem, given: SimpleNamespace) -> dict[str, Array]:
    y = pool(problem, given)["y"]
    if problem.indices is None:
        return {"y": y}
    return {"y": y, "indices": _first_maxima(problem, given.x, y)}


def _scatter(problem: PoolingProblem, positions: Array, values: Array) -> Array:
    """Adds each value at its position in its own sample and channel; -1 is nowhere."""
    batch, channels, *sizes = problem.x.shape
    room = math.prod(sizes) + 1
    starts = numpy.arange(batch * channels).reshape(batch, channels, *[1] * len(sizes)) * room
    sums = numpy.bincount((starts + positions + 1).ravel(), values.ravel(), batch * channels * room)
    return sums.reshape(-1, room)[:, 1:].reshape(problem.x.shape)


def pool_backward(problem: PoolingProblem, given: SimpleNamespace) -> dict[str, Array]:
    if problem.pooling.mode == PoolingMode.MAX:
        indices = given.indices
        if indices is None:
            indices = _first_maxima(problem, given.x, pool(problem, given)["y"])
        return {"dx": _scatter(problem, indices, given.dy)}
    share = given.dy / _divisors(problem, given.dy)
    parts = (_scatter(problem, positions, share) for positions in _window_positions(problem))
    return {"dx": functools.reduce(numpy.add, parts)}
