"""Lowerings that serve several families."""

from collections.abc import Mapping

import attrs

from dnnbackend.arguments import as_real
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.chain import ChainProblem
from dnnbackend.ops.composite import CompositeProblem
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.problem import INDEX_LIMIT, Axis, Problem
from dnnbackend.ops.tensor import FillProblem, TransformProblem
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.runtime.dtypes import HALVES, float32, int32
from dnnbackend.runtime.spec import Layout, TensorSpec

_MOST_SLICES = 4096  # each slice is planned separately, and this many cover terabytes


def fill_empty(problem: Problem, recipe: Recipe) -> bool:
    """All there is to do for an empty problem."""
    result = problem.empty_result
    for name in problem.output_names:
        if recipe[name].spec.size and name not in problem.updated:
            value = result.get(name) if isinstance(result, Mapping) else result
            recipe.fill(recipe[name], as_real(f"the empty_result of {name}", value))
    return True


def _can_accumulate(problem: Problem) -> bool:
    """Whether it has the field `accumulate`, which adds its one output to what is there."""
    return hasattr(problem, "accumulate") and len(problem.output_names) == 1


def _batch_axis(problem: Problem) -> Axis | None:
    """An independent axis that is the first of each operand that has it."""
    for axis in problem.independent_axes():
        sizes = {problem.operands[name].shape[0] for name in axis.positions}
        can_sum = not axis.summed or _can_accumulate(problem)
        if set(axis.positions.values()) == {0} and sizes == {axis.count} and can_sum:
            return axis
    return None


def batch_slices(problem: Problem, recipe: Recipe) -> bool:
    if Feature.LARGE not in problem.features or (axis := _batch_axis(problem)) is None:
        return False
    batch, batched = axis.count, {name: recipe[name] for name in axis.positions}
    sample = max(-(-slot.spec.span // batch) for slot in batched.values())
    if batch == 1 or sample >= INDEX_LIMIT:
        return False
    # Half the limit leaves room for padding; whole multiples of 16 samples stay aligned.
    count = max(INDEX_LIMIT // 2 // sample, 1)
    if count > 16:
        count -= count % 16
    if batch > _MOST_SLICES * count:
        return False
    for start in range(0, batch, count):
        slices = {name: slot[start : start + count] for name, slot in batched.items()}
        if start and axis.summed:
            recipe.rerun(slices, accumulate=True)
        else:
            recipe.rerun(slices)
    return True


def as_2d(problem: ConvolutionBase | PoolingProblem | BatchNormProblem, recipe: Recipe) -> bool:
    missing = 4 - problem.x.rank
    if missing <= 0:
        return False
    new_axes = (None,) * missing
    slots = {name: recipe[name][(slice(None), slice(None), *new_axes)] for name in problem.images}
    if Feature.PER_ACTIVATION in problem.features:
        for name in problem.operands.keys() - problem.images.keys() - {"bias"}:
            slots[name] = recipe[name][(slice(None), *new_axes)]
    if isinstance(problem, BatchNormProblem):
        recipe.rerun(slots)
        return True
    field = "pooling" if isinstance(problem, PoolingProblem) else "conv"
    descriptor = getattr(problem, field)
    plain = {"padding": (0, 0), "stride": 1, "window" if field == "pooling" else "dilation": 1}
    if isinstance(problem, PoolingProblem) and problem.pooling.dilation != 1:
        plain["dilation"] = 1
    lifted = {name: (value, *getattr(descriptor, name)) for name, value in plain.items()}
    recipe.rerun(slots, **{field: attrs.evolve(descriptor, **lifted)})
    return True


def accumulate_after(problem: Problem, recipe: Recipe) -> bool:
    if not (_can_accumulate(problem) and getattr(problem, "accumulate", False)):
        return False
    [name] = problem.output_names
    total = recipe[name]
    part = recipe.temporary(TensorSpec.packed(total.shape, total.dtype, problem.layout))
    recipe.rerun({name: part}, accumulate=False)
    recipe.elementwise("add", total, part, total)
    return True


def converted(problem: Problem, recipe: Recipe, *, other_layout: bool, widen: bool) -> bool:
    """Runs the problem on copies that are packed, aligned and separate, in one layout and type."""
    if isinstance(problem, TransformProblem | FillProblem | ChainProblem | CompositeProblem):
        return False  # these are copies themselves, or are built from steps that convert
    if widen and problem.dtype not in HALVES:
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


def recomputed_indices(problem: PoolingProblem | AdaptivePoolingProblem, recipe: Recipe) -> bool:
    """Max pooling's backward pass without the forward's indices runs the forward again."""
    if not problem.lacks_indices:
        return False
    y = problem.x.like(problem.y.shape)
    operands = {"y": y, "indices": y.like(dtype=int32), "dy": None, "dx": None}
    forward = problem.with_operands(operands, kind="training")
    slots = {name: recipe.temporary(forward.operands[name]) for name in forward.output_names}
    recipe.run(forward, {"x": recipe["x"], **slots})
    recipe.rerun({"indices": slots["indices"]})
    return True
