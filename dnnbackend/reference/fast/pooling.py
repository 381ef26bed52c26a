"""Pooling.

The forward pass reduces one axis at a time, so its cost grows with the sum of the window's sides
and not with their product.
"""

import math

import numpy

from dnnbackend.ops.pooling import PoolingMode, PoolingProblem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.reference.fast.blocks import Block, each_block, formula_in_blocks
from dnnbackend.reference.formulas.pooling import LONGEST_FLOAT32_SUM, check_positions
from dnnbackend.runtime.dtypes import Array, accumulator, float64, store
from dnnbackend.runtime.spec import Layout


def _pool_axis(problem: PoolingProblem, x: Array, axis: int) -> Array:
    """The maxima or sums along one spatial axis, looping over its windows or their taps."""
    pooling, count, size = problem.pooling, problem.y.shape[2 + axis], x.shape[2 + axis]
    window, step, before = pooling.window[axis], pooling.stride[axis], pooling.padding[axis][0]
    gap, reach = pooling.spacing[axis], pooling.reach[axis]
    is_max = pooling.mode == PoolingMode.MAX
    combine, initial = (numpy.maximum, -numpy.inf) if is_max else (numpy.add, 0)
    y = numpy.full_like(x, initial, shape=(*x.shape[: 2 + axis], count, *x.shape[3 + axis :]))
    source, target = x.swapaxes(0, 2 + axis), y.swapaxes(0, 2 + axis)
    if count < window:
        for at, start in enumerate(range(-before, count * step - before, step)):
            combine.reduce(source[max(start, start % gap) : start + reach : gap], out=target[at])
        return y
    for offset in range(-before, reach - before, gap):
        first = max(-(offset // step), 0)  # the first window whose tap is past the padding
        taps = source[first * step + offset : size : step][: max(count - first, 0)]
        into = target[first : first + len(taps)]
        combine(into, taps, out=into)
    return y


def _divisors(problem: PoolingProblem) -> Array:
    pooling, divisors = problem.pooling, numpy.ones(())
    is_inclusive = pooling.mode == PoolingMode.AVERAGE_INCLUSIVE
    for axis, (before, after) in enumerate(pooling.padding):
        starts = numpy.arange(problem.y.shape[2 + axis]) * pooling.stride[axis] - before
        size = problem.x.shape[2 + axis]
        low, high = (-before, size + after) if is_inclusive else (0, size)
        window, gap = pooling.window[axis], pooling.spacing[axis]
        below_low, below_high = ((-((starts - end) // gap)).clip(0, window) for end in (low, high))
        counts = below_high - below_low
        divisors = numpy.multiply.outer(divisors, counts)
    return divisors


def _scatter_channels_last(problem: PoolingProblem) -> Launch:
    """Max pooling's gradient, in memory order. The formula would transpose three tensors."""

    def backward(call: Call) -> None:
        operands = [numpy.asarray(each) for each in (call.indices, call.dy, call.dx)]

        def compute(block: Block) -> None:
            positions, dy, dx = (numpy.moveaxis(each[block], 1, -1) for each in operands)
            check_positions(problem, positions)
            channels = numpy.arange(dx.shape[-1])
            places = positions.reshape(len(dx), -1, len(channels)) * numpy.intp(len(channels))
            places += numpy.arange(0, dx.size, dx[0].size)[:, None, None] + channels
            store(dx, numpy.bincount(places.ravel(), dy.ravel(), dx.size).reshape(dx.shape))

        each_block(compute, problem.x, axes=(0, 1))

    return backward


def pooling(problem: PoolingProblem) -> Launch:
    window, is_max = problem.pooling.window, problem.pooling.mode == PoolingMode.MAX
    if problem.kind == "backward" and problem.indices and problem.layout == Layout.CHANNELS_LAST:
        return _scatter_channels_last(problem)
    if problem.kind == "backward" or problem.indices is not None:
        # The formula makes a few NumPy calls per tap. Larger blocks amortise their overhead.
        scale = max(math.prod(window) // 8, 1)
        return formula_in_blocks(problem, problem.x, axes=(0, 1), scale=scale)
    is_long = not is_max and math.prod(window) > LONGEST_FLOAT32_SUM
    dtype = float64 if is_long else accumulator(problem.dtype)

    def forward(call: Call) -> None:
        x, y = numpy.asarray(call.x), numpy.asarray(call.y)
        divisors = None if is_max else _divisors(problem).astype(dtype)

        def compute(block: Block) -> None:
            values = x[block].astype(dtype, copy=False)
            for axis in range(len(window)):
                values = _pool_axis(problem, values, axis)
            store(y[block], values if divisors is None else values / divisors)

        each_block(compute, problem.x, axes=(0, 1))

    return forward
