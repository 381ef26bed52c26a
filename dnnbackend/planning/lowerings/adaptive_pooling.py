"""Adaptive pooling from reductions, and from pooling with fixed windows."""

import itertools
import math
from typing import NamedTuple

import attrs

from dnnbackend.ops import pooling
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingProblem, window
from dnnbackend.ops.pooling import PoolingDescriptor, PoolingMode
from dnnbackend.ops.reduce import reduce
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import load
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import FLOAT32_INTEGERS, float32, int32
from dnnbackend.runtime.spec import Shape, TensorSpec

_MOST_PHASES = 1024  # each is planned and launched separately
_PLANES = slice(None), slice(None)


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
    """Equal windows at equal distances along one axis. `outputs` are their positions in `y`."""

    outputs: slice
    start: int
    window: int
    stride: int


def _phase_count(old: int, new: int) -> int:
    """The windows repeat after so many. If each is one stride from the last, they are one phase."""
    common = math.gcd(old, new)
    return 1 if old >= new and old % new <= 1 else new // common


def _phases(old: int, new: int) -> list[_Phase]:
    count, phases = _phase_count(old, new), []
    for first in range(count):
        start, end = window(first, old, new)
        phases.append(_Phase(slice(first, None, count), start, end - start, count * old // new))
    return phases


@attrs.frozen
class _Part:
    """One plain pooling: a phase along each axis."""

    mode: PoolingMode
    phases: tuple[_Phase, ...]

    @property
    def descriptor(self) -> PoolingDescriptor:
        _, _, window, stride = zip(*self.phases, strict=True)
        return PoolingDescriptor(self.mode, window, stride)

    @property
    def starts(self) -> Shape:
        return tuple(phase.start for phase in self.phases)

    def of_x(self, x: Slot) -> Slot:
        return x[(*_PLANES, *(slice(start, None) for start in self.starts))]

    def of_y(self, y: Slot) -> Slot:
        return y[(*_PLANES, *(phase.outputs for phase in self.phases))]


def as_pooling(problem: AdaptivePoolingProblem, recipe: Recipe) -> bool:
    if math.prod(_phase_count(*sizes) for sizes in problem.sizes) > _MOST_PHASES:
        return False
    each_axis = (_phases(*sizes) for sizes in problem.sizes)
    parts = [_Part(problem.mode, phases) for phases in itertools.product(*each_axis)]
    if len(parts) == 1:
        plain = pooling.pool(problem.x, parts[0].descriptor)
        recipe.run(attrs.evolve(plain, kind=problem.kind), recipe.operands)
    elif problem.kind == "backward":
        _backward_in_parts(problem, recipe, parts)
    elif problem.indices:
        return _training_in_parts(problem, recipe, parts)
    else:
        for part in parts:
            x = part.of_x(recipe["x"])
            recipe.run(pooling.pool(x.spec, part.descriptor), {"x": x, "y": part.of_y(recipe["y"])})
    return True


def _training_in_parts(problem: AdaptivePoolingProblem, recipe: Recipe, parts: list[_Part]) -> bool:
    """Each part pools a shifted view in the shape of `x`, so its indices are off by a constant."""
    sizes = problem.x.shape[2:]
    if math.prod(sizes) > FLOAT32_INTEGERS:  # there is no arithmetic on integers
        return False
    room = [size + start for size, start in zip(sizes, parts[-1].starts, strict=True)]
    padded = recipe.fill(recipe.temporary(problem.x.like((*problem.x.shape[:2], *room))))
    whole = tuple(map(slice, problem.x.shape))
    recipe.copy(recipe["x"], padded[whole])
    indices = recipe.temporary(problem.y.like(dtype=int32))
    shifts = recipe.temporary(TensorSpec((1, 1, *problem.y.shape[2:]), float32))
    for part in parts:
        x = part.of_x(padded)[whole]
        slots = {"x": x, "y": part.of_y(recipe["y"]), "indices": part.of_y(indices)}
        recipe.run(pooling.pool_training(x.spec, part.descriptor), slots)
        shift = sum(start * math.prod(sizes[axis + 1 :]) for axis, start in enumerate(part.starts))
        recipe.fill(part.of_y(shifts), shift)
    positions = recipe.copy(indices, recipe.temporary(problem.y.like(dtype=float32)))
    recipe.copy(recipe.elementwise("add", positions, shifts, positions), recipe["indices"])
    return True


def _backward_in_parts(problem: AdaptivePoolingProblem, recipe: Recipe, parts: list[_Part]) -> None:
    """Each part finds its maxima again, since the reserve counts from the start of `x`."""
    x, y, dy = (load(recipe, name).slot for name in ("x", "y", "dy"))
    total, term = recipe.fill(recipe.temporary(x.spec.like())), recipe.temporary(x.spec.like())
    for part in parts:
        slots = {"x": part.of_x(x), "y": part.of_y(y), "dy": part.of_y(dy), "dx": part.of_x(term)}
        forward = pooling.pool(slots["x"].spec, part.descriptor)
        recipe.run(attrs.evolve(forward, kind="backward"), slots)
        recipe.elementwise("add", part.of_x(total), part.of_x(term), part.of_x(total))
    recipe.copy(total, recipe["dx"])


AS_REDUCTION = Lowering("as_reduction", AdaptivePoolingProblem, as_reduction)
AS_POOLING = Lowering("as_pooling", AdaptivePoolingProblem, as_pooling)
