"""Pooling, as a maximum or a sum over the window's positions."""

import functools
import math
from types import SimpleNamespace

import numpy

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingProblem
from dnnbackend.ops.pooling import POOL, POOL_BACKWARD, POOL_TRAINING, PoolingMode, PoolingProblem
from dnnbackend.ops.window import interior, padded_sizes
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.reference.formulas.windows import pad, taps
from dnnbackend.runtime.dtypes import Array

AnyPooling = PoolingProblem | AdaptivePoolingProblem

# The terms are added one by one, so float32 would lose too much in a larger window.
LONGEST_FLOAT32_SUM = 64


def _window_elements(
    problem: PoolingProblem, x: Array, padding: float, beyond: float
) -> list[Array]:
    """For each position in the window, every window's element. `beyond` fills the overhang."""
    pooling = problem.pooling
    sizes = padded_sizes(x.shape[2:], pooling.padding)
    axes = zip(problem.y.shape[2:], pooling.stride, pooling.reach, sizes, strict=True)
    overhang = tuple((0, max((count - 1) * step + n - size, 0)) for count, step, n, size in axes)
    padded = pad(pad(x, pooling.padding, padding), overhang, beyond)
    places = taps(pooling.window, problem.y.shape[2:], pooling.stride, pooling.spacing)
    return [padded[met] for _, met in places]


def _divisors(problem: PoolingProblem, like: Array) -> Array:
    ones = numpy.ones((1, 1, *problem.x.shape[2:]), like.dtype)
    padding_counts = problem.pooling.mode == PoolingMode.AVERAGE_INCLUSIVE
    return functools.reduce(numpy.add, _window_elements(problem, ones, padding_counts, 0))


@register_formula(POOL)
def pool(problem: PoolingProblem, given: SimpleNamespace) -> dict[str, Array]:
    if problem.pooling.mode == PoolingMode.MAX:
        elements = _window_elements(problem, given.x, -numpy.inf, -numpy.inf)
        return {"y": functools.reduce(numpy.maximum, elements)}
    is_long = math.prod(problem.pooling.window) > LONGEST_FLOAT32_SUM
    x = given.x.astype(numpy.float64) if is_long else given.x
    total = functools.reduce(numpy.add, _window_elements(problem, x, 0, 0))
    return {"y": total / _divisors(problem, total)}


def _window_positions(problem: PoolingProblem) -> list[Array]:
    """The row-major position in x of each of `_window_elements`; -1 in the padding."""
    sizes = problem.x.shape[2:]
    return _window_elements(problem, numpy.arange(math.prod(sizes)).reshape(1, 1, *sizes), -1, -1)


def _first_maxima(problem: PoolingProblem, x: Array, y: Array) -> Array:
    indices = numpy.full(y.shape, -1, numpy.int32)
    elements = _window_elements(problem, x, -numpy.inf, -numpy.inf)
    for element, position in zip(elements, _window_positions(problem), strict=True):
        is_first = (indices < 0) & ((element == y) | numpy.isnan(element))
        numpy.copyto(indices, position, "same_kind", where=is_first)
    return indices


@register_formula(POOL_TRAINING)
def pool_training(problem: PoolingProblem, given: SimpleNamespace) -> dict[str, Array]:
    y = pool(problem, given)["y"]
    if problem.indices is None:
        return {"y": y}
    return {"y": y, "indices": _first_maxima(problem, given.x, y)}


def check_positions(problem: AnyPooling, positions: Array) -> None:
    if not (positions.min() >= 0 and positions.max() < math.prod(problem.x.shape[2:])):
        raise InvalidArgumentError("reserve is not from the training pass on this x")


def scatter(problem: AnyPooling, positions: Array, values: Array) -> Array:
    """Adds each value at its position in its own sample and channel."""
    (batch, channels), sizes = values.shape[:2], problem.x.shape[2:]
    starts = numpy.arange(batch * channels).reshape(batch, channels, *[1] * len(sizes))
    places = starts * math.prod(sizes) + positions
    check_positions(problem, positions)
    sums = numpy.bincount(places.ravel(), values.ravel(), starts.size * math.prod(sizes))
    return sums.reshape(batch, channels, *sizes)


@register_formula(POOL_BACKWARD)
def pool_backward(problem: PoolingProblem, given: SimpleNamespace) -> dict[str, Array]:
    if problem.pooling.mode == PoolingMode.MAX:
        indices = given.indices
        if indices is None:
            indices = _first_maxima(problem, given.x, pool(problem, given)["y"])
        return {"dx": scatter(problem, indices, given.dy)}
    share = given.dy / _divisors(problem, given.dy)
    pooling, sizes = problem.pooling, problem.x.shape[2:]
    axes = zip(
        padded_sizes(sizes, pooling.padding),
        share.shape[2:],
        pooling.stride,
        pooling.reach,
        strict=True,
    )
    room = [max(size, (count - 1) * step + reach) for size, count, step, reach in axes]
    dx = numpy.zeros_like(share, shape=(*share.shape[:2], *room))
    for _, met in taps(pooling.window, share.shape[2:], pooling.stride, pooling.spacing):
        dx[met] += share
    return {"dx": dx[interior(sizes, pooling.padding)]}
