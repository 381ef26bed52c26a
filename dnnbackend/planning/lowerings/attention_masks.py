"""Attention's mask in the forms that a vendor's fused kernel takes."""

from dnnbackend.ops.attention import AttentionProblem
from dnnbackend.ops.reduce import reduce
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.runtime.dtypes import bool_
from dnnbackend.runtime.spec import TensorSpec


def additive_mask(problem: AttentionProblem, recipe: Recipe) -> bool:
    """A bool mask as its logarithm, 0 or -inf."""
    if problem.mask is None or problem.mask.dtype != bool_:
        return False
    mask = recipe["mask"]
    stored = mask[tuple(slice(None if step else 1) for step in mask.strides)]
    bias = recipe.copy(stored, recipe.temporary(TensorSpec(stored.shape, problem.dtype)))
    recipe.rerun({"mask": recipe.activate(bias, bias, "log")})
    return True


def whole_mask_gradient(problem: AttentionProblem, recipe: Recipe) -> bool:
    """The gradient of a mask that samples or heads share, as the sum of each one's.

    It is only for a mask with an element for each query and key, whose size is already quadratic.
    """
    scores, dmask = problem.scores_shape, problem.dmask
    if dmask is None or dmask.shape == scores or dmask.shape[-2:] != scores[2:]:
        return False
    parts = recipe.temporary(TensorSpec(scores, dmask.dtype))
    recipe.rerun({"mask": recipe["mask"].broadcast_to(scores), "dmask": parts})
    total = recipe["dmask"][(None,) * (len(scores) - dmask.rank)]
    shared = [axis for axis, size in enumerate(total.shape) if size == 1]
    recipe.run(reduce(parts.spec, "sum", shared, keepdims=True), {"x": parts, "y": total})
    return True
