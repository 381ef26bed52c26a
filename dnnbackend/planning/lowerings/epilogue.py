"""The steps that follow a product in a fusion."""

from dnnbackend.ops.activation import Activation, activate_backward
from dnnbackend.ops.epilogue import EpilogueProblem
from dnnbackend.planning.lowerings.recipe import Recipe, Scale
from dnnbackend.planning.steps import Slot


def finish(
    recipe: Recipe,
    x: Slot,
    y: Slot,
    activation: Activation,
    bias: Slot | None = None,
    side_input: Slot | None = None,
    x_scale: Scale = 1.0,
    side_scale: Scale = 1.0,
) -> None:
    """`y = activation(x_scale * x + bias + side_scale * side_input)`. `x` may be `y`.

    It is one step if the backend has a runner for that. Otherwise it writes over `x`.
    """
    operands = {"x": x, "y": y, "bias": bias, "side_input": side_input}
    slots = {name: slot for name, slot in operands.items() if slot}
    epilogue = EpilogueProblem(x=x.spec, y=y.spec, activation=activation)
    epilogue = epilogue.with_operands({name: slot.spec for name, slot in slots.items()})
    if (bias or side_input or activation or x_scale != 1) and recipe.is_offered(epilogue):
        recipe.run(epilogue, slots, x_scale=x_scale, side_scale=side_scale)
        return
    bias, side_input = (
        recipe.copy(each, recipe.temporary(each.spec.like(dtype=x.dtype)))
        if each and each.dtype != x.dtype
        else each
        for each in (bias, side_input)
    )
    if bias:
        recipe.elementwise("add", x, bias, x, a_scale=x_scale)
    elif x_scale != 1:
        recipe.copy(x, x, x_scale)
    if side_input:
        result = y if y.dtype == x.dtype else x
        x = recipe.elementwise("add", x, side_input, result, b_scale=side_scale)
    if activation:
        x = recipe.activate(x, y if y.dtype == x.dtype else x, activation)
    if x != y:
        recipe.copy(x, y)


def through_activation(recipe: Recipe, activation: Activation, x: Slot, dy: Slot, dx: Slot) -> Slot:
    """`dx = dy * slope(x)`, where the activation's result was not kept."""
    in_one_pass = EpilogueProblem(x=x.spec, dy=dy.spec, y=dx.spec, activation=activation)
    if recipe.is_offered(in_one_pass):
        recipe.run(in_one_pass, {"x": x, "dy": dy, "y": dx})
        return dx
    y = recipe.activate(x, recipe.temporary(x.spec.like()), activation)
    step = activate_backward(x.spec, y.spec, dy.spec, activation)
    recipe.run(step, {"x": x, "y": y, "dy": dy, "dx": dx})
    return dx
