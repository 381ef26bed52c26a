"""Transposed convolution as the directions of convolution, with `x` and `y` exchanged."""

import attrs

from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.ops.batch_norm import parameter_shape
from dnnbackend.ops.bias import convolve_backward_bias
from dnnbackend.ops.transposed_convolution import TransposedConvolutionProblem
from dnnbackend.planning.lowerings.epilogue import finish, through_activation
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.steps import Slot


def unfused_transposed(problem: TransposedConvolutionProblem, recipe: Recipe) -> bool:
    x = recipe["x"]
    if problem.plain.y.shape != x.shape:  # zeros stand for the positions that it lacks
        x = recipe.fill(recipe.temporary(x.spec.like(problem.plain.y.shape)))
        recipe.copy(recipe["x"], _own_part(problem, x))
    if problem.kind == "backward":
        _backward(problem, recipe, x)
    elif total := recipe.operands.get("total"):
        _forward(problem, recipe, x, total, IDENTITY)
        recipe.activate(total, recipe["y"], problem.activation)
    else:
        _forward(problem, recipe, x, recipe["y"], problem.activation)
    return True


def _own_part(problem: TransposedConvolutionProblem, extended: Slot) -> Slot:
    return extended[tuple(map(slice, problem.x.shape))]


def _convolve(
    problem: TransposedConvolutionProblem, recipe: Recipe, kind: str, **slots: Slot
) -> None:
    recipe.run(attrs.evolve(problem.plain, kind=kind), slots)


def _forward(
    problem: TransposedConvolutionProblem, recipe: Recipe, x: Slot, y: Slot, activation: Activation
) -> None:
    _convolve(problem, recipe, "backward_data", dy=x, w=recipe["w"], dx=y)
    if bias := recipe.operands.get("bias"):
        bias = bias.reshape(parameter_shape(bias.spec, y.spec))
    finish(recipe, y, y, activation, bias)


def _backward(problem: TransposedConvolutionProblem, recipe: Recipe, x: Slot) -> None:
    dtotal = recipe["dy"]
    if problem.activation:
        if (total := recipe.operands.get("total")) is None:
            _forward(problem, recipe, x, total := recipe.temporary(problem.y.like()), IDENTITY)
        result = recipe.temporary(problem.y.like())
        dtotal = through_activation(recipe, problem.activation, total, dtotal, result)
    _convolve(problem, recipe, "backward_filter", x=dtotal, dy=x, dw=recipe["dw"])
    if x.shape == problem.x.shape:
        _convolve(problem, recipe, "forward", x=dtotal, w=recipe["w"], y=recipe["dx"])
    else:  # x is then a copy, and is no longer needed
        _convolve(problem, recipe, "forward", x=dtotal, w=recipe["w"], y=x)
        recipe.copy(_own_part(problem, x), recipe["dx"])
    if problem.dbias:
        step = convolve_backward_bias(dtotal.spec, False)
        recipe.run(step, {"dy": dtotal, "db": recipe["dbias"]})


UNFUSED = Lowering("unfused", TransposedConvolutionProblem, unfused_transposed, None, splits=True)
