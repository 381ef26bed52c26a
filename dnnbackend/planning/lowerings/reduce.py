"""Reductions from elementwise steps."""

import numpy

from dnnbackend.ops.activation import Activation
from dnnbackend.ops.reduce import ReduceOperation, ReduceProblem
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import Term, blank, load, store


def decomposed_reduce(problem: ReduceProblem, recipe: Recipe) -> bool:
    scale = 1 / problem.count if problem.operation == ReduceOperation.MEAN else 1.0
    if problem.kind == "forward":
        operation = problem.operation if problem.selects else "add"
        store("y", _by_halving(problem, operation, Term(recipe, recipe["x"])), scale)
    elif problem.selects:
        y, dy = (load(recipe, name, problem.kept_shape) for name in ("y", "dy"))
        chosen = _equal(load(recipe, "x"), y)
        # A step that is itself a reduction could not use this lowering.
        chosen *= dy / _by_halving(problem, "add", chosen)
        store("dx", chosen)
    else:
        dy_slot = recipe["dy"].reshape(problem.kept_shape)
        recipe.copy(dy_slot.broadcast_to(problem.x.shape), recipe["dx"], scale)
    return True


def _by_halving(problem: ReduceProblem, operation: str, x: Term) -> Term:
    """With the reduced axes first, each step folds the last half of the rows onto the first."""
    recipe, count = x.recipe, problem.count
    kept = [axis for axis in range(problem.x.rank) if axis not in problem.axes]
    rows = load(recipe, x.slot.permute([*problem.axes, *kept]), (count, -1)).slot
    while half := count // 2:
        recipe.elementwise(operation, rows[:half], rows[count - half : count], rows[:half])
        count -= half
    return Term(recipe, rows[0].reshape(problem.kept_shape))


def _equal(x: Term, y: Term) -> Term:
    """1 where they are equal, 0 where they are not, and NaN where either is."""
    # Infinities cannot be subtracted, so they are clipped. That makes one equal to the largest
    # number, from which it still differs if both are halved first.
    clip = Activation("band_pass", float(numpy.finfo(x.slot.dtype).max))
    gap = x.then(clip) - y.then(clip)
    gap += (x * 0.5).then(clip) - (y * 0.5).then(clip)
    minus_one = Term(x.recipe, x.recipe.fill(blank(x.recipe, x.slot.shape), -1))
    return gap.then("abs").gradient("relu", minus_one) + 1.0


DECOMPOSED = Lowering("decomposed", ReduceProblem, decomposed_reduce)
