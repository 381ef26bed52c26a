"""Attention's mask in the forms that a vendor's fused kernel takes."""

from dnnbackend.ops.attention import AttentionProblem
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import reduce_into
from dnnbackend.runtime.dtypes import bool_
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.views import stored_part

_ROW_ELEMENTS = 8  # a multiple of 16 bytes in every float type


def additive_mask(problem: AttentionProblem, recipe: Recipe) -> bool:
    """A copy of the mask whose rows are aligned. A bool one becomes its logarithm, 0 or -inf."""
    mask = recipe.operands.get("mask")
    if mask is None or not mask.shape or (mask.dtype != bool_ and has_aligned_rows(mask.spec)):
        return False
    stored = mask[stored_part(mask.spec)]
    *outer, keys = stored.shape
    dtype = problem.dtype if mask.dtype == bool_ else mask.dtype
    padded = recipe.temporary(TensorSpec((*outer, keys + -keys % _ROW_ELEMENTS), dtype))
    bias = recipe.copy(stored, padded[..., :keys])
    if mask.dtype == bool_:
        recipe.activate(bias, bias, "log")
    recipe.rerun({"mask": bias.broadcast_to(mask.shape)})
    return True


def has_aligned_rows(mask: TensorSpec) -> bool:
    outer = zip(mask.shape[:-1], mask.strides, strict=False)
    return mask.aligned and all(size == 1 or step % _ROW_ELEMENTS == 0 for size, step in outer)


def whole_mask_gradient(problem: AttentionProblem, recipe: Recipe) -> bool:
    """The gradient of a mask that samples or heads share, as the sum of each one's.

    It is only for a mask with an element for each query and key, whose size is already quadratic.
    """
    scores, dmask = problem.scores_shape, problem.dmask
    if dmask is None or dmask.shape == scores or dmask.shape[-2:] != scores[2:]:
        return False
    mask = recipe["mask"].broadcast_to(scores)
    parts = recipe.temporary(TensorSpec(scores, dmask.dtype))
    if not recipe.is_offered(problem.with_operands({"mask": mask.spec, "dmask": parts.spec})):
        return False  # `query_blocks` would run it, and needs far less scratch by itself
    recipe.rerun({"mask": mask, "dmask": parts})
    reduce_into(recipe, "sum", parts, recipe["dmask"])
    return True


ADDITIVE_MASK = Lowering("additive_mask", AttentionProblem, additive_mask, None)
WHOLE_MASK_GRADIENT = Lowering("whole_mask_gradient", AttentionProblem, whole_mask_gradient, None)
