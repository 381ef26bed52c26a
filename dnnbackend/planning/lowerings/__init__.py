"""Ways to solve a problem through other problems on the same device."""

from collections.abc import Iterator
from functools import partial

import attrs

from dnnbackend.arguments import as_instance
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.activation import WITH_ANY_ACTIVATION
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingProblem
from dnnbackend.ops.attention import AttentionProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.composite import CompositeProblem
from dnnbackend.ops.convolution import ConvolutionBase, ConvolutionProblem
from dnnbackend.ops.features import Feature
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.ops.padding import WITH_ANY_BORDER
from dnnbackend.ops.pooling import WITH_DILATION, PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.lowerings import (
    adaptive_pooling,
    attention,
    cross_entropy,
    linear,
    norm,
    reduce,
    resize,
    softmax,
    tensor,
    transposed_convolution,
)
from dnnbackend.planning.lowerings.attention_masks import additive_mask, whole_mask_gradient
from dnnbackend.planning.lowerings.batch_norm import unfused_batch_norm
from dnnbackend.planning.lowerings.composite import composed
from dnnbackend.planning.lowerings.convolution import (
    as_float64,
    flip_copy,
    matmul_as_convolution,
    matmul_as_forward_convolution,
    padded_copy,
    unfused,
)
from dnnbackend.planning.lowerings.general import (
    accumulate_after,
    as_2d,
    batch_slices,
    converted,
    fill_empty,
    recomputed_indices,
)
from dnnbackend.planning.lowerings.im2col import convolution_as_matmul
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.pooling import phases
from dnnbackend.planning.lowerings.recipe import Recipe

EMPTY = Lowering("empty", Problem, fill_empty, None)  # the only way to run an empty problem

_FAMILIES = (
    softmax,
    cross_entropy,
    norm,
    reduce,
    linear,
    attention,
    transposed_convolution,
    resize,
    adaptive_pooling,
    tensor,
)
_TO_CONVOLUTION = "as_convolution", "as_forward_convolution"


def _conversion(name: str, *, other_layout: bool = False, widen: bool = False) -> Lowering:
    return Lowering(name, Problem, partial(converted, other_layout=other_layout, widen=widen), None)


# In order of preference. A step of the problem's own class may use only later stages, so lowering
# always ends.
_STAGES: tuple[tuple[Lowering, ...], ...] = (
    (Lowering("composed", CompositeProblem, composed, WITH_ANY_BORDER, splits=True),),
    (Lowering("phases", PoolingProblem, phases, WITH_DILATION),),
    (
        Lowering(
            "recomputed_indices",
            (PoolingProblem, AdaptivePoolingProblem),
            recomputed_indices,
            WITH_DILATION,
        ),
    ),
    attention.BEFORE_COPIES,
    (Lowering("additive_mask", AttentionProblem, additive_mask, None),),
    (Lowering("whole_mask_gradient", AttentionProblem, whole_mask_gradient, None),),
    (Lowering("batch_slices", Problem, batch_slices, None),),
    (
        Lowering(
            "as_2d",
            (ConvolutionBase, PoolingProblem, BatchNormProblem),
            as_2d,
            WITH_ANY_ACTIVATION | WITH_DILATION,
        ),
    ),
    (
        Lowering("unfused", FusedConvolutionProblem, unfused, WITH_ANY_ACTIVATION, splits=True),
        Lowering("unfused", BatchNormProblem, unfused_batch_norm, WITH_ANY_ACTIVATION, splits=True),
    ),
    tuple(each for family in _FAMILIES for each in family.BEFORE_COPIES if family is not attention),
    (Lowering("accumulate_after", Problem, accumulate_after, None),),
    (
        Lowering("as_convolution", MatmulProblem, matmul_as_convolution, excludes=("im2col",)),
        Lowering(
            "as_forward_convolution",
            MatmulProblem,
            matmul_as_forward_convolution,
            excludes=("im2col",),
        ),
    ),
    (Lowering("flip_copy", ConvolutionProblem, flip_copy),),
    (Lowering("asymmetric_pad", ConvolutionProblem, partial(padded_copy, Feature.ASYMMETRIC)),),
    (
        _conversion("packed_copies"),
        _conversion("other_layout", other_layout=True),
        # It takes any layout and type, so it shares their stage: no conversion may lead to it.
        Lowering("im2col", ConvolutionProblem, convolution_as_matmul, excludes=_TO_CONVOLUTION),
        _conversion("as_float32", widen=True),
        _conversion("as_float32_other_layout", other_layout=True, widen=True),
        Lowering("as_float64", ConvolutionProblem, as_float64),
        *(each for family in _FAMILIES for each in family.AFTER_COPIES),
    ),
    (Lowering("explicit_pad", ConvolutionProblem, partial(padded_copy, Feature.PADDING)),),
    tensor.AFTER_WIDENING,
)

_registered: dict[str, Lowering] = {}


def _checked_build(lowering: Lowering, problem: Problem, recipe: Recipe) -> bool:
    """Catches the mistakes that would silently drop a lowering, or leave an output unwritten."""
    applies = lowering.build(problem, recipe)
    if not isinstance(applies, bool):
        raise InvalidArgumentError(f"the build of {lowering.name} must return True or False")
    written = {s.slots[name].source for s in recipe.steps for name in s.problem.output_names}
    if applies and (unwritten := set(problem.output_names) - written):
        raise InvalidArgumentError(f"no step of {lowering.name} writes {min(unwritten)}")
    return applies


def register_lowering(lowering: Lowering) -> Lowering:
    """Offers a lowering to every backend in this process, and returns it.

    It ranks after a backend's own runners, and before the built-in lowerings. Register it before
    its problems are first planned, since backends cache their plans.

    Raises:
        InvalidArgumentError: Its name is taken.
    """
    name = as_instance("lowering", lowering, Lowering).name
    taken = [EMPTY, *(each for stage in _STAGES for each in stage)]
    earlier = _registered.get(name)
    is_reload = earlier is not None and repr(earlier.problem) == repr(lowering.problem)
    if any(each.name == name for each in taken) or (earlier and not is_reload):
        raise InvalidArgumentError(f"a lowering named {name!r} already exists")
    # It belongs to no stage, so it must exclude itself for lowering to end.
    _registered[name] = attrs.evolve(
        lowering, build=partial(_checked_build, lowering), excludes=(name, *lowering.excludes)
    )
    return lowering


def lowerings_for(problem: Problem, first_stage: int) -> Iterator[tuple[Lowering, int]]:
    """Those for the problem's class, best first, each with the first stage for its own steps."""
    staged = [(each, first_stage) for each in _registered.values()]
    for index, stage in enumerate(_STAGES[first_stage:], first_stage):
        staged += [(each, index + 1) for each in stage]
    return ((each, stage) for each, stage in staged if isinstance(problem, each.problem))
