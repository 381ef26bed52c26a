"""Batch norm without its options: narrow parameters, a side input and an activation."""

import attrs

from dnnbackend.ops.activation import IDENTITY
from dnnbackend.ops.batch_norm import NARROW_PARAMETERS, NORM_OPERANDS, BatchNormProblem
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.writer import StepWriter
from dnnbackend.planning.steps import Passed, Slot, Step
from dnnbackend.runtime.dtypes import float32
from dnnbackend.runtime.spec import TensorSpec


def write_widened(writer: StepWriter, step: Step) -> None:
    """Adds a batch norm that has narrow parameters, as one on float32 copies of them."""
    problem, slots = step.problem, step.slots
    names = [name for name in (*NORM_OPERANDS, "dscale", "doffset") if name in slots]
    wide = {name: writer.temporary(TensorSpec(slots[name].shape, float32)) for name in names}
    for name in names:
        if name in problem.input_names:
            writer.copy(slots[name], wide[name])
    specs = {name: slot.spec for name, slot in wide.items()}
    writer.steps.append(
        attrs.evolve(step, problem=problem.with_operands(specs), slots={**slots, **wide})
    )
    for name in names:
        if name in (*problem.updated, *problem.output_names):
            writer.copy(wide[name], slots[name])


def widened_parameters(problem: BatchNormProblem, recipe: Recipe) -> bool:
    if NARROW_PARAMETERS not in problem.features:
        return False
    write_widened(recipe, Step(problem, recipe.operands, {"factor": Passed("factor")}))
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
