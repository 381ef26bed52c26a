"""How each composite operation is built from the others."""

from dnnbackend.ops.batch_norm import parameter_shape
from dnnbackend.ops.composite import (
    BiasAddProblem,
    BorderProblem,
    CompositeProblem,
    ConcatenateProblem,
    QuantizedProblem,
    SeparableProblem,
)
from dnnbackend.ops.convolution import ConvolutionDescriptor, convolve
from dnnbackend.ops.padding import PaddingProblem
from dnnbackend.ops.window import interior
from dnnbackend.planning.lowerings.padding import border_gradient, repeated_border
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.steps import Passed


def composed(problem: CompositeProblem, recipe: Recipe) -> bool:
    match problem:
        case BiasAddProblem():
            bias = recipe["bias"].reshape(parameter_shape(problem.bias, problem.x))
            recipe.elementwise("add", recipe["x"], bias, recipe["y"])
        case PaddingProblem(kind="pad"):
            repeated_border(problem, recipe)
        case PaddingProblem():
            border_gradient(problem, recipe)
        case BorderProblem(kind="pad"):
            padded = recipe.fill(recipe["y"], Passed("value"))
            recipe.copy(recipe["x"], padded[interior(problem.x.shape[2:], problem.amounts)])
        case BorderProblem():
            recipe.copy(recipe["x"][interior(problem.y.shape[2:], problem.amounts)], recipe["y"])
        case ConcatenateProblem():
            _concatenate(problem, recipe)
        case SeparableProblem():
            _separable(problem, recipe)
        case QuantizedProblem():
            _dequantized(problem, recipe)
        case _:
            return False
    return True


def _concatenate(problem: ConcatenateProblem, recipe: Recipe) -> None:
    start, leading = 0, (slice(None),) * problem.axis
    for name in problem.input_names:
        end = start + recipe[name].shape[problem.axis]
        recipe.copy(recipe[name], recipe["y"][(*leading, slice(start, end))])
        start = end


def _separable(problem: SeparableProblem, recipe: Recipe) -> None:
    first = convolve(problem.x, problem.depthwise, problem.conv)
    middle = recipe.temporary(first.y)
    recipe.run(first, {"x": recipe["x"], "w": recipe["depthwise"], "y": middle})
    second = convolve(first.y, problem.pointwise, ConvolutionDescriptor())
    recipe.run(second, {"x": middle, "w": recipe["pointwise"], "y": recipe["y"]})


def _dequantized(problem: QuantizedProblem, recipe: Recipe) -> None:
    plain = problem.plain
    spec = plain.inputs[1]
    w = recipe.copy(recipe["w"], recipe.temporary(spec.like(dtype=problem.scales.dtype)))
    recipe.elementwise("multiply", w, recipe["scales"].reshape(problem.scales_shape), w)
    if w.dtype != spec.dtype:
        w = recipe.copy(w, recipe.temporary(spec))
    recipe.run(plain, dict(zip(plain.operands, (recipe["x"], w, recipe["y"]), strict=True)))
