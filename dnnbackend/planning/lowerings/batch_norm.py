"""Batch norm without its options: narrow parameters, a side input and an activation."""

from collections.abc import Mapping

import attrs

from dnnbackend.ops.activation import IDENTITY
from dnnbackend.ops.batch_norm import NARROW_PARAMETERS, NORM_OPERANDS, BatchNormProblem
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.writer import StepWriter
from dnnbackend.planning.steps import Passed, Slot
from dnnbackend.runtime.dtypes import float32
from dnnbackend.runtime.spec import TensorSpec


def wide_copies(writer: StepWriter, slots: Mapping[str, Slot]) -> dict[str, Slot]:
    """Those of a batch norm's narrow parameters."""
    spec = TensorSpec(slots["scale"].shape, float32)
    return {name: writer.copy(slots[name], writer.temporary(spec)) for name in NORM_OPERANDS}


def widened_parameters(problem: BatchNormProblem, recipe: Recipe) -> bool:
    if NARROW_PARAMETERS not in problem.features:
        return False
    recipe.rerun(wide_copies(recipe, recipe.operands))
    return True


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
