"""Adaptive pooling from reductions, and from pooling with fixed windows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from dnnbackend.ops import pooling
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingProblem, window
from dnnbackend.ops.pooling import PoolingDescriptor, PoolingMode
from dnnbackend.ops.reduce import reduce
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import blank, counting, load
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import FLOAT32_INTEGERS

_MOST_PHASES = 2**14  # along one axis; each is planned and launched separately


def as_reduction(problem: AdaptivePoolingProblem, recipe: Recipe) -> bool:
    """Global pooling. `reduce` has no indices, and shares a maximum's gradient among ties."""
    is_max, is_backward = problem.mode == PoolingMode.MAX, problem.kind == "backward"
    if math.prod(problem.y.shape[2:]) > 1 or (is_max and problem.kind != "forward"):
        return False
    if is_backward:
        share = 1 / math.prod(problem.x.shape[2:])
        recipe.copy(recipe["dy"].broadcast_to(problem.x.shape), recipe["dx"], share)
    else:
        step = reduce(problem.x, "max" if is_max else "mean", range(2, problem.x.rank), True)
        recipe.run(step, recipe.operands)
    return True


class _Phase(NamedTuple):
    """Equal windows at equal distances along one axis, which never overlap."""

    inputs: tuple[slice, ...]
    outputs: tuple[slice, ...]
    descriptor: PoolingDescriptor

    def forward(self, recipe: Recipe, x: Slot, y: Slot) -> None:
        slots = {"x": x[self.inputs], "y": y[self.outputs]}
        recipe.run(pooling.pool(slots["x"].spec, self.descriptor), slots)

    def backward(self, recipe: Recipe, x: Slot, y: Slot, dy: Slot, dx: Slot) -> None:
        inputs, outputs = self.inputs, self.outputs
        slots = {"x": x[inputs], "y": y[outputs], "dy": dy[outputs], "dx": dx[inputs]}
        forward = pooling.pool(slots["x"].spec, self.descriptor)
        recipe.run(attrs.evolve(forward, kind="backward"), slots)


def _phase_count(old: int, new: int) -> int:
    """The windows repeat after so many."""
    return new // math.gcd(old, new)


def _phases(problem: AdaptivePoolingProblem, axis: int) -> Iterator[_Phase]:
    old, new = problem.sizes[axis - 2]
    count, leading = _phase_count(old, new), (slice(None),) * axis
    stride = count * old // new
    for first in range(count):
        start, end = window(first, old, new)
        windows, strides = ([1] * len(problem.sizes) for _ in range(2))
        windows[axis - 2], strides[axis - 2] = end - start, stride if count < new else 1
        yield _Phase(
            (*leading, slice(start, old - stride + end)),
            (*leading, slice(first, None, count)),
            PoolingDescriptor(problem.mode, windows, strides),
        )


class _Pass(NamedTuple):
    """The pooling of `x` into `y` along one axis."""

    x: Slot
    y: Slot
    phases: list[_Phase]


def as_pooling(problem: AdaptivePoolingProblem, recipe: Recipe) -> bool:
    if all(old >= new and old % new <= 1 for old, new in problem.sizes):  # one stride apart
        windows = [window(0, old, new)[1] for old, new in problem.sizes]
        strides = [old // new for old, new in problem.sizes]
        plain = pooling.pool(problem.x, PoolingDescriptor(problem.mode, windows, strides))
        recipe.run(attrs.evolve(plain, kind=problem.kind), recipe.operands)
        return True
    if max(_phase_count(*sizes) for sizes in problem.sizes) > _MOST_PHASES:
        return False
    needs_indices = "indices" in problem.output_names
    if needs_indices and math.prod(problem.x.shape[2:]) > FLOAT32_INTEGERS:  # counted in floats
        return False
    passes = _each_axis(problem, recipe)
    if problem.kind == "backward":
        recipe.copy(_gradient(recipe, passes), recipe["dx"])
    else:
        recipe.copy(passes[-1].y, recipe["y"])
    if needs_indices:
        recipe.copy(_winners(recipe, passes), recipe["indices"])
    return True


def _each_axis(problem: AdaptivePoolingProblem, recipe: Recipe) -> list[_Pass]:
    """The last axis goes first, so that a tie goes to the first element in row-major order."""
    x, passes = load(recipe, "x").slot, []
    for axis in reversed(range(2, x.ndim)):
        if x.shape[axis] != problem.y.shape[axis]:
            y = blank(recipe, (*x.shape[:axis], *problem.y.shape[axis:]))
            passes.append(_Pass(x, y, phases := list(_phases(problem, axis))))
            for phase in phases:
                phase.forward(recipe, x, y)
            x = y
    return passes


def _gradient(recipe: Recipe, passes: list[_Pass]) -> Slot:
    """Each phase finds its maxima again, since the reserve counts from the start of `x`."""
    dy = load(recipe, "dy").slot
    for x, y, phases in reversed(passes):
        dx, term = recipe.fill(blank(recipe, x.shape)), blank(recipe, x.shape)
        for phase in phases:
            phase.backward(recipe, x, y, dy, term)
            recipe.elementwise("add", dx[phase.inputs], term[phase.inputs], dx[phase.inputs])
        dy = dx
    return dy


def _winners(recipe: Recipe, passes: list[_Pass]) -> Slot:
    """The maxima's positions. A gradient of ones marks each, and zeroes the others' positions."""
    sizes = passes[0].x.shape[2:]
    positions = counting(recipe, math.prod(sizes)).reshape((1, 1, *sizes))
    for x, y, phases in passes:
        ones = recipe.fill(blank(recipe, y.shape), 1)
        marks, winners = blank(recipe, x.shape), blank(recipe, y.shape)
        for phase in phases:
            phase.backward(recipe, x, y, ones, marks)
            marked = marks[phase.inputs]
            recipe.elementwise("multiply", marked, positions[phase.inputs], marked)
            phase.forward(recipe, marks, winners)
        positions = winners
    return positions


AS_REDUCTION = Lowering("as_reduction", AdaptivePoolingProblem, as_reduction)
AS_POOLING = Lowering("as_pooling", AdaptivePoolingProblem, as_pooling)
