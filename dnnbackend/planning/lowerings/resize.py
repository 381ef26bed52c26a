"""Resizing from copies and sums."""

import itertools
import math
from collections.abc import Iterator

import numpy

from dnnbackend.ops.features import BASE_FEATURES
from dnnbackend.ops.reduce import reduce
from dnnbackend.ops.resampling import Taps
from dnnbackend.ops.resize import LONGEST_PLANNED_AXIS, RESIZE, ResizeMode, ResizeProblem
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import blank, load
from dnnbackend.planning.steps import Slot

_MOST_STEPS = 2**15  # along one axis; each is planned and launched separately
_HANDLES = BASE_FEATURES | set(RESIZE.features)


def _repeats(problem: ResizeProblem, old: int, new: int) -> bool:
    """Whether each element along the axis is only copied, and all equally often."""
    if old in (1, new):
        return True
    return problem.mode == ResizeMode.NEAREST and new % old == 0 and problem.is_exact(old, new)


def as_broadcast(problem: ResizeProblem, recipe: Recipe) -> bool:
    """Splits each axis of `y` into that of `x` and the repeats, to copy along those or sum them."""
    if not all(_repeats(problem, old, new) for old, new in problem.sizes):
        return False
    names = ("dx", "dy") if problem.kind == "backward" else ("x", "y")
    x, y = (recipe[name] for name in names)
    split = [size for old, new in problem.sizes for size in (old, new // old)]
    y = y.reshape((*y.shape[:2], *split))
    x = x[(slice(None), slice(None), *[slice(None), None] * len(problem.sizes))]
    if problem.kind == "backward":
        recipe.run(reduce(y.spec, "sum", range(3, y.spec.rank, 2), True), {"x": y, "y": x})
    else:
        recipe.copy(x.broadcast_to(y.shape), y)
    return True


def _diagonals(taps: Taps, count: int, size: int) -> Iterator[tuple[slice, slice, float]]:
    """The taps as slices of the result and the source that have one weight."""
    periods = math.gcd(count, size)
    target_step, source_step = count // periods, size // periods
    period, phase = divmod(taps.targets, target_step)
    keys = numpy.stack([period, taps.weights, taps.sources - period * source_step, phase])
    order = numpy.lexsort(keys)
    moves = numpy.diff(keys[:, order])
    breaks = numpy.flatnonzero((moves[0] != 1) | moves[1:].any(0))
    for first, last in zip(order[[0, *breaks + 1]], order[[*breaks, -1]], strict=True):
        yield (
            slice(taps.targets[first], taps.targets[last] + 1, target_step),
            slice(taps.sources[first], taps.sources[last] + 1, source_step),
            float(taps.weights[first]),
        )


def _along_axis(problem: ResizeProblem, recipe: Recipe, axis: int, source: Slot, to: Slot) -> bool:
    taps = problem.taps(*problem.sizes[axis - 2])
    if problem.kind == "backward":
        taps = taps.transposed()
    each = _diagonals(taps, to.shape[axis], source.shape[axis])
    if len(diagonals := list(itertools.islice(each, _MOST_STEPS + 1))) > _MOST_STEPS:
        return False
    only_copies = problem.mode == ResizeMode.NEAREST and problem.kind == "forward"
    if not only_copies:
        recipe.fill(to)
    leading = (slice(None),) * axis
    for targets, sources, weight in diagonals:
        term, total = source[(*leading, sources)], to[(*leading, targets)]
        if only_copies:
            recipe.copy(term, total)
        else:
            recipe.elementwise("add", total, term, total, b_scale=weight)
    return True


def by_slices(problem: ResizeProblem, recipe: Recipe) -> bool:
    """Each axis in turn. The weights repeat along it, so a strided slice takes many at once."""
    if max(map(max, problem.sizes)) > LONGEST_PLANNED_AXIS:
        return False
    source, result = (recipe[name] for name in problem.operands)
    values = load(recipe, source).slot
    for axis, size in enumerate(result.shape):
        if size != values.shape[axis]:
            shape = (*result.shape[: axis + 1], *values.shape[axis + 1 :])
            resized = blank(recipe, shape)
            if not _along_axis(problem, recipe, axis, values, resized):
                return False
            values = resized
    recipe.copy(values, result)
    return True


AS_BROADCAST = Lowering("as_broadcast", ResizeProblem, as_broadcast, _HANDLES)
BY_SLICES = Lowering("by_slices", ResizeProblem, by_slices, _HANDLES)
