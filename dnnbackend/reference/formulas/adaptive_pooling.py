"""Adaptive pooling, along each spatial axis in turn."""

import math
from types import SimpleNamespace

import numpy

from dnnbackend.ops.adaptive_pooling import (
    ADAPTIVE_POOL,
    ADAPTIVE_POOL_BACKWARD,
    ADAPTIVE_POOL_TRAINING,
    AdaptivePoolingProblem,
    window,
)
from dnnbackend.ops.pooling import PoolingMode
from dnnbackend.ops.resampling import Taps
from dnnbackend.reference.formulas.pooling import scatter
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.reference.formulas.resize import weighted_sums
from dnnbackend.runtime.dtypes import Array


def _averages(old: int, new: int) -> Taps:
    """A tap for each element of each window, in order."""
    starts, ends = window(numpy.arange(new), old, new)
    counts = ends - starts
    targets = numpy.arange(new).repeat(counts)
    sources = numpy.arange(targets.size) + (ends - counts.cumsum())[targets]
    return Taps(targets, sources, 1 / counts[targets])


def _maxima(problem: AdaptivePoolingProblem, x: Array) -> tuple[Array, Array]:
    """Each window's maximum, and the position of its first maximum or NaN."""
    count = math.prod(x.shape[2:])
    y, indices = x, numpy.arange(count).reshape(1, 1, *x.shape[2:])
    for axis, (old, new) in enumerate(problem.sizes, 2):
        targets, sources, _ = _averages(old, new)
        elements, firsts = y.take(sources, axis), targets.searchsorted(numpy.arange(new))
        y = numpy.maximum.reduceat(elements, firsts, axis)
        wins = (elements == y.take(targets, axis)) | numpy.isnan(elements)
        winners = numpy.where(wins, indices.take(sources, axis), count)
        indices = numpy.minimum.reduceat(winners, firsts, axis)
    return y, indices


@register_formula(ADAPTIVE_POOL)
@register_formula(ADAPTIVE_POOL_TRAINING)
def forward(problem: AdaptivePoolingProblem, given: SimpleNamespace) -> dict[str, Array]:
    if problem.mode == PoolingMode.MAX:
        return dict(zip(problem.output_names, _maxima(problem, given.x), strict=False))
    return {"y": weighted_sums(problem, _averages, given.x)}


@register_formula(ADAPTIVE_POOL_BACKWARD)
def backward(problem: AdaptivePoolingProblem, given: SimpleNamespace) -> dict[str, Array]:
    if problem.mode != PoolingMode.MAX:
        return {"dx": weighted_sums(problem, _averages, given.dy)}
    indices = _maxima(problem, given.x)[1] if given.indices is None else given.indices
    return {"dx": scatter(problem, indices, given.dy)}
