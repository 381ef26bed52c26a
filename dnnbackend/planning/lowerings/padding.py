"""Borders that repeat elements, and their gradients, as copies and sums of slices."""

from collections.abc import Iterator

from dnnbackend.ops.padding import PaddingProblem, PadMode
from dnnbackend.ops.window import interior
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import reduce_into
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import accumulator


def _borders(problem: PaddingProblem, padded: Slot) -> Iterator[tuple[Slot, Slot]]:
    """Each side of the border, and the part of `padded` that it repeats.

    A side spans the borders of the axes before its own, so they fill the corners in this order.
    """
    inner = interior(problem.x.shape[2:], problem.amounts)
    for axis, (before, after) in enumerate(problem.amounts, 2):
        size, leading = problem.x.shape[axis], (slice(None),) * axis
        band = padded[(*leading, slice(None), *inner[axis + 1 :])]
        middle = band[(*leading, inner[axis])]
        sources = {
            PadMode.REFLECT: (slice(before, 0, -1), slice(-2, -2 - after, -1)),
            PadMode.REPLICATE: (slice(1), slice(-1, None)),
            PadMode.CIRCULAR: (slice(size - before, None), slice(after)),
        }
        sides = slice(before), slice(before + size, None)
        for side, source in zip(sides, sources[problem.mode], strict=True):
            if (border := band[(*leading, side)]).size:
                yield border, middle[(*leading, source)]


def repeated_border(problem: PaddingProblem, recipe: Recipe) -> None:
    recipe.copy(recipe["x"], recipe["y"][interior(problem.x.shape[2:], problem.amounts)])
    for border, source in _borders(problem, recipe["y"]):
        recipe.copy(source.broadcast_to(border.shape), border)


def border_gradient(problem: PaddingProblem, recipe: Recipe) -> None:
    totals = recipe["dy"]
    if problem.mode != PadMode.CONSTANT:
        wide = totals.spec.like(dtype=accumulator(problem.dtype))
        totals = recipe.copy(totals, recipe.temporary(wide))
        for border, source in reversed(list(_borders(problem, totals))):
            if border.shape != source.shape:
                border = reduce_into(recipe, "sum", border, recipe.temporary(source.spec.like()))
            recipe.elementwise("add", source, border, source)
    recipe.copy(totals[interior(problem.x.shape[2:], problem.amounts)], recipe["dx"])
