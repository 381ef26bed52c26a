"""Lowerings from convolution, and to it."""

import attrs

from dnnbackend.ops.activation import IDENTITY
from dnnbackend.ops.batch_norm import NORM_OPERANDS, BatchNormProblem, parameter_shape
from dnnbackend.ops.convolution import (
    ConvolutionBase,
    ConvolutionDescriptor,
    ConvolutionProblem,
    convolve,
)
from dnnbackend.ops.features import Feature
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.ops.window import interior, padded_sizes
from dnnbackend.planning.lowerings.epilogue import finish
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import float32, float64, int8
from dnnbackend.runtime.spec import Layout, TensorSpec


def unfused(problem: FusedConvolutionProblem, recipe: Recipe) -> bool:
    plain = convolve(problem.x, problem.w, problem.conv)
    integer = problem.dtype == int8
    # y holds the running result, unless it is also the side input or would round too early.
    total = recipe.temporary(plain.y) if integer or problem.in_place else recipe["y"]
    recipe.run(plain, {"x": recipe["x"], "w": recipe["w"], "y": total})
    if integer:
        total = recipe.copy(total, recipe.temporary(plain.y.like(dtype=float32)))
    if bias := recipe.operands.get("bias"):
        bias = bias.reshape(parameter_shape(bias.spec, problem.y))
    if problem.epsilon is None:
        scales = recipe.scale("conv_scale"), recipe.scale("side_scale")
        side = recipe.operands.get("side_input")
        finish(recipe, total, recipe["y"], problem.activation, bias, side, *scales)
    else:
        _finish_with_batch_norm(problem, recipe, total, bias, problem.epsilon)
    return True


def _finish_with_batch_norm(
    problem: FusedConvolutionProblem, recipe: Recipe, total: Slot, bias: Slot | None, epsilon: float
) -> None:
    integer = problem.dtype == int8
    result = total if integer else recipe["y"]
    finish(recipe, total, total, IDENTITY, bias, x_scale=recipe.scale("conv_scale"))
    slots = {"x": total, "y": result, **{name: recipe[name] for name in NORM_OPERANDS}}
    if side := recipe.operands.get("side_input"):
        if integer or "side_scale" in problem.scaled:
            scaled = recipe.temporary(side.spec.like(dtype=total.dtype))
            side = recipe.copy(side, scaled, recipe.scale("side_scale"))
        slots["side_input"] = side
    norm = BatchNormProblem(
        kind="inference",
        x=total.spec,
        y=result.spec,
        scale=recipe["scale"].spec,
        offset=recipe["offset"].spec,
        epsilon=epsilon,
        activation=problem.activation,
    )
    recipe.run(norm, slots)
    if integer:
        recipe.copy(result, recipe["y"])


def _tiles_packed_image(problem: ConvolutionBase) -> bool:
    sizes = problem.x.shape[2:], problem.y.shape[2:], problem.w.shape[2:], problem.conv.stride
    others = Feature.PADDING, Feature.DILATION, Feature.GROUPS, Feature.FLIP, Feature.PER_ACTIVATION
    return (
        all(
            size == count * taps and (stride == taps or count == 1)
            for size, count, taps, stride in zip(*sizes, strict=True)
        )
        and problem.features.isdisjoint(others)
        and all(spec.is_packed(Layout.CHANNELS_LAST) for spec in problem.images.values())
    )


def patch_rows(problem: ConvolutionBase, recipe: Recipe) -> bool:
    """Views each row of a window as one long pixel, and each row of windows as a sample."""
    is_wide = problem.kind == "forward" and problem.w.rank == 4 and problem.w.shape[3] > 1
    if not (is_wide and _tiles_packed_image(problem)):
        return False
    samples, filters, down, across = problem.y.shape
    rows = problem.w.shape[2] if across > 1 else 1  # with one window across, its rows adjoin too
    pixels = {"x": (samples * down, rows, across), "w": (filters, rows, 1)}
    slots = {}
    for name in problem.images:
        shape = *pixels.get(name, (samples * down, 1, across)), -1
        slots[name] = recipe[name].permute((0, 2, 3, 1)).reshape(shape).permute((0, 3, 1, 2))
    recipe.rerun(slots, conv=attrs.evolve(problem.conv, stride=(1, 1)))
    return True


def flip_copy(problem: ConvolutionProblem, recipe: Recipe) -> bool:
    if not problem.conv.flip_filter:
        return False
    backwards = (slice(None),) * 2 + (slice(None, None, -1),) * (problem.w.rank - 2)
    name = "dw" if problem.kind == "backward_filter" else "w"
    flipped = recipe.temporary(TensorSpec.packed(problem.w.shape, problem.w.dtype, problem.layout))
    if name == "w" or problem.accumulate:
        recipe.copy(recipe[name][backwards], flipped)
    recipe.rerun({name: flipped}, conv=attrs.evolve(problem.conv, flip_filter=False))
    if name == "dw":
        recipe.copy(flipped[backwards], recipe[name])
    return True


def padded_copy(feature: Feature, problem: ConvolutionProblem, recipe: Recipe) -> bool:
    if feature not in problem.features:
        return False
    x, pads = problem.x, problem.conv.padding
    shape = (*x.shape[:2], *padded_sizes(x.shape[2:], pads))
    padded = recipe.temporary(TensorSpec.packed(shape, x.dtype, problem.layout))
    inside = padded[interior(x.shape[2:], pads)]
    unpadded = attrs.evolve(problem.conv, padding=((0, 0),) * len(pads))
    if problem.kind == "backward_data":
        recipe.rerun({"dx": padded}, conv=unpadded)
        recipe.copy(inside, recipe["dx"])
    else:
        recipe.fill(padded)
        recipe.copy(recipe["x"], inside)
        recipe.rerun({"x": padded}, conv=unpadded)
    return True


def _matrices(recipe: Recipe) -> tuple[Slot, Slot, Slot] | None:
    """The operands of a matmul as single matrices, if they can be viewed so."""
    a, b, y = recipe["a"], recipe["b"], recipe["y"]
    if b.spec.rank > 2:
        return None
    if a.spec.rank == 2:
        return a, b, y
    if a.spec.is_packed() and y.spec.is_packed():
        return a.reshape((-1, a.shape[-1])), b, y.reshape((-1, y.shape[-1]))
    return None


def _direction_without_copies(a: Slot, b: Slot) -> str:
    """Each direction of a 1 x 1 convolution is a matrix product with one operand transposed."""
    if a.permute((1, 0)).spec.is_packed() and not a.spec.is_packed():
        return "backward_filter"
    return "forward" if b.permute((1, 0)).spec.is_packed() else "backward_data"


def _multiply_by_convolving(recipe: Recipe, kind: str, a: Slot, b: Slot, y: Slot) -> None:
    matrices = {
        "forward": {"x": a, "w": b.permute((1, 0)), "y": y},
        "backward_data": {"dy": a, "w": b, "dx": y},
        "backward_filter": {"x": b, "dy": a.permute((1, 0)), "dw": y},
    }[kind]
    slots = {name: matrix[..., None, None] for name, matrix in matrices.items()}
    x, w = (slots.get(name) or slots[f"d{name}"] for name in "xw")
    recipe.run(attrs.evolve(convolve(x.spec, w.spec, ConvolutionDescriptor()), kind=kind), slots)


def matmul_as_convolution(problem: MatmulProblem, recipe: Recipe) -> bool:
    if (matrices := _matrices(recipe)) is None:
        return False
    _multiply_by_convolving(recipe, _direction_without_copies(*matrices[:2]), *matrices)
    return True


def matmul_as_forward_convolution(problem: MatmulProblem, recipe: Recipe) -> bool:
    """For a backend without the backward directions. Its step may have to copy an operand."""
    matrices = _matrices(recipe)
    if matrices is None or _direction_without_copies(*matrices[:2]) == "forward":
        return False
    _multiply_by_convolving(recipe, "forward", *matrices)
    return True


def as_float64(problem: ConvolutionProblem, recipe: Recipe) -> bool:
    """Sums of int8 products are exact in float64, but not in float32."""
    if problem.dtype != int8:
        return False
    wide = {
        name: recipe.temporary(TensorSpec.packed(spec.shape, float64, problem.layout))
        for name, spec in problem.operands.items()
    }
    for name in problem.input_names:
        recipe.copy(recipe[name], wide[name])
    recipe.rerun(wide)
    recipe.copy(wide["y"], recipe["y"])
    return True
