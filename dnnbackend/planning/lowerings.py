"""Ways to solve a problem through other problems on the same device.

Each lowering fills a recipe and returns True, or returns False where it does not apply.
"""

from collections.abc import Callable, Iterator
from functools import partial

import attrs

from dnnbackend.ops.batch_norm import NORM_OPERANDS, BatchNormProblem, parameter_shape
from dnnbackend.ops.convolution import ConvolutionBase, ConvolutionProblem, convolve
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.problem import INDEX_LIMIT, Feature, Problem
from dnnbackend.ops.tensor import FillProblem, TransformProblem
from dnnbackend.ops.window import interior, padded_sizes
from dnnbackend.planning.recipe import Recipe
from dnnbackend.runtime.dtypes import HALVES, float32, float64, int8
from dnnbackend.runtime.spec import Layout, TensorSpec

Lowering = Callable[[Recipe], bool]


def zero_outputs(recipe: Recipe) -> bool:
    """All there is to do for an empty problem."""
    for name in recipe.problem.output_names:
        if recipe[name].spec.size and name not in recipe.problem.updated:
            recipe.fill(recipe[name])
    return True


def _batch_slices(recipe: Recipe) -> bool:
    problem = recipe.problem
    batched = {name: recipe[name] for name in problem.batched}
    if Feature.LARGE not in problem.features or not batched:
        return False
    batch = next(iter(batched.values())).shape[0]
    sample = max(-(-slot.spec.span // batch) for slot in batched.values())
    if batch == 1 or sample >= INDEX_LIMIT:
        return False
    # Half the limit leaves room for padding; whole multiples of 16 samples stay aligned.
    count = max(INDEX_LIMIT // 2 // sample, 1)
    count -= count % 16 if count > 16 else 0
    sums_batch = any(name not in batched for name in problem.output_names)
    for start in range(0, batch, count):
        slices = {name: slot[start : start + count] for name, slot in batched.items()}
        recipe.rerun(slices, **({"accumulate": True} if start and sums_batch else {}))
    return True


def _as_2d(recipe: Recipe) -> bool:
    problem = recipe.problem
    if not isinstance(problem, ConvolutionBase | PoolingProblem | BatchNormProblem):
        return False
    missing = 4 - problem.x.rank
    if missing <= 0:
        return False
    new_axes = (None,) * missing
    slots = {name: recipe[name][(slice(None), slice(None), *new_axes)] for name in problem.images}
    if Feature.PER_ACTIVATION in problem.features:
        for name in problem.operands.keys() - problem.images.keys() - {"bias"}:
            slots[name] = recipe[name][:, None]
    if isinstance(problem, BatchNormProblem):
        recipe.rerun(slots)
        return True
    field = "pooling" if isinstance(problem, PoolingProblem) else "conv"
    descriptor = getattr(problem, field)
    plain = {"padding": (0, 0), "stride": 1, "window" if field == "pooling" else "dilation": 1}
    lifted = {name: (value, *getattr(descriptor, name)) for name, value in plain.items()}
    recipe.rerun(slots, **{field: attrs.evolve(descriptor, **lifted)})
    return True


def _unfused(recipe: Recipe) -> bool:
    problem = recipe.problem
    if not isinstance(problem, FusedConvolutionProblem):
        return False
    y, side = recipe["y"], recipe.operands.get("side_input")
    plain = convolve(problem.x, problem.w, problem.conv)
    integer = problem.dtype == int8
    # y holds the running result, unless it is also the side input or would round too early.
    total = recipe.temporary(plain.y) if integer or problem.in_place else y
    recipe.run(plain, {"x": recipe["x"], "w": recipe["w"], "y": total})
    if integer:
        wide = plain.y.like(dtype=float32)
        total = recipe.copy(total, recipe.temporary(wide))
        side = None if side is None else recipe.copy(side, recipe.temporary(wide))
    result = total if integer else y

    conv_scale, side_scale = recipe.scale("conv_scale"), recipe.scale("side_scale")
    if problem.bias is not None:
        bias = recipe["bias"].reshape(parameter_shape(problem.bias, problem.y))
        recipe.elementwise("add", total, bias, total, a_scale=conv_scale)
    elif conv_scale != 1:
        recipe.copy(total, total, conv_scale)

    if problem.scale is not None and problem.offset is not None and problem.epsilon is not None:
        slots = {"x": total, "y": result, **{name: recipe[name] for name in NORM_OPERANDS}}
        if side is not None:
            if side_scale != 1:
                side = recipe.copy(side, recipe.temporary(side.spec.like()), side_scale)
            slots["side_input"] = side
        norm = BatchNormProblem(
            kind="inference",
            x=total.spec,
            y=result.spec,
            scale=problem.scale,
            offset=problem.offset,
            epsilon=problem.epsilon,
            activation=problem.activation,
        )
        recipe.run(norm, slots)
    else:
        if side is not None:
            recipe.elementwise("add", total, side, result, b_scale=side_scale)
        if problem.activation:
            recipe.activate(result, result, problem.activation)
    if integer:
        recipe.copy(result, y)
    return True


def _accumulate_after(recipe: Recipe) -> bool:
    if Feature.ACCUMULATE not in recipe.problem.features:
        return False
    [name] = recipe.problem.output_names
    total = recipe[name]
    part = recipe.temporary(TensorSpec.packed(total.shape, total.dtype, recipe.problem.layout))
    recipe.rerun({name: part}, accumulate=False)
    recipe.elementwise("add", total, part, total)
    return True


def _flip_copy(recipe: Recipe) -> bool:
    problem = recipe.problem
    if not (isinstance(problem, ConvolutionProblem) and problem.conv.flip_filter):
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


def _padded_copy(feature: Feature, recipe: Recipe) -> bool:
    problem = recipe.problem
    if not (isinstance(problem, ConvolutionProblem) and feature in problem.features):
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


def _converted(other_layout: bool, widen: bool, recipe: Recipe) -> bool:
    """Copies the operands that are not packed, aligned and separate, in one layout and type."""
    problem = recipe.problem
    if isinstance(problem, TransformProblem | FillProblem) or (
        widen and problem.dtype not in HALVES
    ):
        return False
    layout = problem.layout
    if other_layout:
        [layout] = set(Layout) - {layout}
        if all(spec.is_packed(layout) for spec in problem.images.values()):
            return False
    copies = {}
    for name, spec in problem.operands.items():
        dtype = float32 if widen and spec.dtype in HALVES else spec.dtype
        wanted = TensorSpec.packed(spec.shape, dtype, problem.layout_of(name, layout))
        if spec != wanted or (problem.in_place and name == problem.output_names[0]):
            copies[name] = recipe.temporary(wanted)
    if not copies:
        return False
    for name, copy in copies.items():
        if name in problem.input_names or name in problem.updated:
            recipe.copy(recipe[name], copy)
    recipe.rerun(copies)
    for name, copy in copies.items():
        if name in problem.output_names or name in problem.updated:
            recipe.copy(copy, recipe[name])
    return True


def _as_float64(recipe: Recipe) -> bool:
    """Sums of int8 products are exact in float64, as they are not in float32."""
    problem = recipe.problem
    if not (isinstance(problem, ConvolutionProblem) and problem.dtype == int8):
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


# In order of preference. A step of the problem's own family uses only later stages, so
# lowering always ends.
_STAGES: tuple[dict[str, Lowering], ...] = (
    {"batch_slices": _batch_slices},
    {"as_2d": _as_2d},
    {"unfused": _unfused},
    {"accumulate_after": _accumulate_after},
    {"flip_copy": _flip_copy},
    {"asymmetric_pad": partial(_padded_copy, Feature.ASYMMETRIC)},
    {
        "packed_copies": partial(_converted, False, False),
        "other_layout": partial(_converted, True, False),
        "as_float32": partial(_converted, False, True),
        "as_float32_other_layout": partial(_converted, True, True),
        "as_float64": _as_float64,
    },
    {"explicit_pad": partial(_padded_copy, Feature.PADDING)},
)


def lowerings(
    problem: Problem, alignment: int, first_stage: int
) -> Iterator[tuple[str, Recipe, int]]:
    """The name and recipe of each lowering that applies, with the stage that follows its own."""
    for index, stage in enumerate(_STAGES[first_stage:], first_stage):
        for name, lower in stage.items():
            if lower(recipe := Recipe(problem, alignment)):
                yield name, recipe, index + 1
