"""Terms for formulas that reduce rows. 16-bit data is computed in float32, and rounded once."""

from dnnbackend.ops.reduce import reduce
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import Term
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import accumulator
from dnnbackend.runtime.spec import Shape, TensorSpec


def blank(recipe: Recipe, shape: Shape) -> Slot:
    return recipe.temporary(TensorSpec(shape, accumulator(recipe.problem.dtype)))


def load(recipe: Recipe, source: str | Slot, shape: Shape | None = None) -> Term:
    """A row-major copy of an operand or a slot, in any shape. Steps may write over it."""
    slot = recipe[source] if isinstance(source, str) else source
    copy = recipe.copy(slot, blank(recipe, slot.shape))
    return Term(recipe, copy if shape is None else copy.reshape(shape))


def store(name: str, x: Term, scale: float = 1.0) -> None:
    output = x.recipe[name]
    x.recipe.copy(x.slot.reshape(output.shape), output, scale)


def reduced(operation: str, x: Term, axes: int | tuple[int, ...], keepdims: bool = True) -> Term:
    step = reduce(x.slot.spec, operation, axes, keepdims)
    x.recipe.run(step, {"x": x.slot, "y": (y := blank(x.recipe, step.y.shape))})
    return Term(x.recipe, y)
