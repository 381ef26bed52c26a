"""The built-in lowerings, in order of preference."""

from functools import partial

from dnnbackend.ops.activation import WITH_ANY_ACTIVATION
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingProblem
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
    attention_masks,
    cross_entropy,
    linear,
    norm,
    reduce,
    resize,
    softmax,
    tensor,
    transposed_convolution,
)
from dnnbackend.planning.lowerings.batch_norm import unfused_batch_norm, widened_parameters
from dnnbackend.planning.lowerings.composite import composed
from dnnbackend.planning.lowerings.convolution import (
    as_float64,
    flip_copy,
    matmul_as_convolution,
    matmul_as_forward_convolution,
    padded_copy,
    patch_rows,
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

EMPTY = Lowering("empty", Problem, fill_empty, None)  # the only way to run an empty problem

_TO_CONVOLUTION = "as_convolution", "as_forward_convolution"


def _conversion(name: str, *, other_layout: bool = False, widen: bool = False) -> Lowering:
    return Lowering(name, Problem, partial(converted, other_layout=other_layout, widen=widen), None)


# A step of the problem's own class may use only later stages, so lowering always ends.
STAGES: tuple[tuple[Lowering, ...], ...] = (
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
    (attention.RECOMPUTED_LOG_SUM,),
    (attention_masks.ADDITIVE_MASK,),
    (attention_masks.WHOLE_MASK_GRADIENT,),
    (Lowering("widened_parameters", BatchNormProblem, widened_parameters, None),),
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
        linear.UNFUSED,
        transposed_convolution.UNFUSED,
        resize.AS_BROADCAST,
        adaptive_pooling.AS_REDUCTION,
        tensor.REINTERPRETED,
        tensor.SUMMED_GRADIENTS,
    ),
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
        # These too take any layout and type.
        softmax.DECOMPOSED,
        cross_entropy.DECOMPOSED,
        norm.DECOMPOSED,
        reduce.DECOMPOSED,
        attention.QUERY_BLOCKS,
        resize.BY_SLICES,
        adaptive_pooling.AS_POOLING,
    ),
    (Lowering("explicit_pad", ConvolutionProblem, partial(padded_copy, Feature.PADDING)),),
    (Lowering("patch_rows", ConvolutionBase, patch_rows, WITH_ANY_ACTIVATION),),
    tensor.FROM_BASIC_OPERATIONS,  # last, since `as_float32` must be able to lead to them
)
