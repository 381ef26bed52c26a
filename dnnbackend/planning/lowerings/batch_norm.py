"""Batch norm apart from the side input and the activation that are fused into it."""

import attrs

from dnnbackend.ops.activation import IDENTITY
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.steps import Passed, Slot


def unfused_batch_norm(problem: BatchNormProblem, recipe: Recipe) -> bool:
    if problem.kind == "backward" or not (problem.activation or problem.side_input):
        return False
    # The steps run in the parameters' type, so that a 16-bit result is rounded only once.
    wide = problem.x.like(dtype=problem.scale.dtype)

    def widened(slot: Slot) -> Slot:
        return slot if slot.dtype == wide.dtype else recipe.copy(slot, recipe.temporary(wide))

    total = recipe.temporary(wide)
    slots = {name: slot for name, slot in recipe.operands.items() if name != "side_input"}
    slots |= {"x": widened(recipe["x"]), "y": total}
    plain = attrs.evolve(problem, side_input=None, activation=IDENTITY)
    recipe.run(plain, slots, factor=Passed("factor"))
    if problem.side_input:
        recipe.elementwise("add", total, widened(recipe["side_input"]), total)
    if problem.activation:
        recipe.activate(total, total, problem.activation)
    recipe.copy(total, recipe["y"])
    return True
