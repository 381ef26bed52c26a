"""A fully connected layer as matrix products."""

from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.ops.bias import convolve_backward_bias
from dnnbackend.ops.linear import LinearProblem, linear
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.planning.lowerings.epilogue import finish, through_activation
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import accumulator
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.views import reshaped_strides


def unfused_linear(problem: LinearProblem, recipe: Recipe) -> bool:
    if problem.kind == "backward":
        _backward(problem, recipe)
    elif total := recipe.operands.get("total"):
        _forward(problem, recipe, total, IDENTITY)
        recipe.activate(total, recipe["y"], problem.activation)
    else:
        _forward(problem, recipe, recipe["y"], problem.activation)
    return True


def _forward(problem: LinearProblem, recipe: Recipe, y: Slot, activation: Activation) -> None:
    plain = linear(problem.x, problem.w, problem.bias, problem.side_input, None)
    plain = plain.with_operands({"y": y.spec}, in_place=problem.in_place)
    # A BLAS can often add the bias and the side input, but has few activations.
    if problem.activation and recipe.is_offered(plain):
        recipe.run(plain, {**{name: recipe[name] for name in plain.input_names}, "y": y})
        if activation:
            recipe.activate(y, y, activation)
        return
    x, w = _matrices(recipe["x"]), recipe["w"].permute((1, 0))
    addends = recipe.operands.get("bias"), recipe.operands.get("side_input")
    # An addend may cancel most of the product, so that is left unrounded where a BLAS can do so.
    wide = TensorSpec(_matrices(y).shape, accumulator(y.dtype))
    can_widen = wide.dtype != y.dtype and recipe.is_offered(
        MatmulProblem(a=x.spec, b=w.spec, y=wide)
    )
    dtype = wide.dtype if any(addends) and can_widen else y.dtype
    is_apart = problem.in_place or dtype != y.dtype
    product = recipe.temporary(TensorSpec(y.shape, dtype)) if is_apart else y
    recipe.matmul(x, w, _matrices(product))
    finish(recipe, product, y, activation, *addends)


def _backward(problem: LinearProblem, recipe: Recipe) -> None:
    dtotal, dside = recipe["dy"], recipe.operands.get("dside")
    if problem.activation:
        packed = TensorSpec(problem.y.shape, problem.dtype)
        if (total := recipe.operands.get("total")) is None:
            _forward(problem, recipe, total := recipe.temporary(packed), IDENTITY)
        dtotal = through_activation(
            recipe, problem.activation, total, dtotal, dside or recipe.temporary(packed)
        )
    elif dside:
        recipe.copy(dtotal, dside)
    rows = _one_matrix(problem, recipe, dtotal)
    recipe.matmul(_matrices(dtotal), recipe["w"], _matrices(recipe["dx"]))
    recipe.matmul(rows.permute((1, 0)), _one_matrix(problem, recipe, recipe["x"]), recipe["dw"])
    if problem.dbias:
        recipe.run(convolve_backward_bias(rows.spec, False), {"dy": rows, "db": recipe["dbias"]})


def _matrices(slot: Slot) -> Slot:
    return slot if slot.ndim > 1 else slot[None]


def _one_matrix(problem: LinearProblem, recipe: Recipe, slot: Slot) -> Slot:
    """The slot with all its leading axes as one, through a copy if its strides need that."""
    shape = problem.rows, slot.shape[-1]
    if slot.size and reshaped_strides(slot.spec, shape) is None:
        slot = recipe.copy(slot, recipe.temporary(TensorSpec(slot.shape, slot.dtype)))
    return slot.reshape(shape)


UNFUSED = Lowering("unfused", LinearProblem, unfused_linear, None, splits=True)
