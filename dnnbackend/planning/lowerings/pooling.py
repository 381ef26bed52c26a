"""Dilated pooling as undilated poolings of strided views, for backends that have only those."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from dnnbackend.ops.pooling import PoolingMode, PoolingProblem, ResolvedPooling, pool
from dnnbackend.planning.lowerings.recipe import Recipe

_MOST_PHASES = 4096  # each is a step


class _Phase(NamedTuple):
    """Along one axis, the windows whose elements all lie a whole number of gaps apart."""

    x: slice
    y: slice
    stride: int
    padding: tuple[int, int]  # with the ceil-mode overhang


def _phases_along(problem: PoolingProblem, axis: int) -> Iterator[_Phase]:
    pooling, size, count = problem.pooling, problem.x.shape[2 + axis], problem.y.shape[2 + axis]
    gap, step = pooling.spacing[axis], pooling.stride[axis]
    period = gap // math.gcd(gap, step)
    for first in range(min(period, count, _MOST_PHASES + 1)):
        starts = range(count)[first::period]
        low, high = (at * step - pooling.padding[axis][0] for at in (starts[0], starts[-1]))
        taps = range(low, high + pooling.reach[axis], gap)
        inside = range(max(low, low % gap), min(size, taps.stop), gap)
        before = taps.index(inside.start)
        padding = before, len(taps) - len(inside) - before
        x = slice(inside.start, inside.stop, gap)
        yield _Phase(x, slice(first, None, period), period * step // gap, padding)


def phases(problem: PoolingProblem, recipe: Recipe) -> bool:
    pooling = problem.pooling
    # A view's indices are not those of x, and an overhang must not be counted as padding.
    counts_overhang = pooling.mode == PoolingMode.AVERAGE_INCLUSIVE and pooling.ceil_mode
    if pooling.dilation == 1 or problem.indices or counts_overhang:
        return False
    if recipe.is_offered(pool(problem.x, pooling)):
        return False
    axes = [list(_phases_along(problem, axis)) for axis in range(len(pooling.window))]
    if math.prod(map(len, axes)) > _MOST_PHASES:
        return False
    if problem.dx:
        recipe.fill(recipe["dx"])  # the views never overlap, but may leave gaps
    for phase in itertools.product(*axes):
        x, y, stride, padding = zip(*phase, strict=True)
        views = {
            name: slot[(..., *(x if name in ("x", "dx") else y))]
            for name, slot in recipe.operands.items()
        }
        recipe.rerun(views, pooling=ResolvedPooling(pooling.mode, pooling.window, stride, padding))
    return True
