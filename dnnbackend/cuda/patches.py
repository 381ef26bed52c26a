"""Convolutions whose windows tile the input, such as patch embeddings: one copy and a product."""

import math

from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.runtime.dtypes import FLOATS, HALVES, float32

_OTHER_GEOMETRY = frozenset({Feature.PADDING, Feature.DILATION, Feature.GROUPS})
_HIGH_REUSE = 256
_CHANNEL_VECTOR = 8


def reuse(problem: ConvolutionBase) -> float:
    """Multiply-adds for each element of the windows and the output. Copies cost less with more."""
    filters, depth = problem.w.shape[0], math.prod(problem.w.shape[1:])
    return filters * depth / (filters + depth)


def im2col_is_fastest(problem: ConvolutionBase, allow_tf32: bool) -> bool:
    tiles_input = problem.w.shape[2:] == problem.conv.stride and Feature.STRIDE in problem.features
    if not tiles_input or problem.features & _OTHER_GEOMETRY or problem.dtype not in FLOATS:
        return False
    if reuse(problem) >= _HIGH_REUSE:
        return True
    has_channel_vectors = problem.x.shape[1] % _CHANNEL_VECTOR == 0
    if problem.dtype in HALVES or (problem.dtype == float32 and allow_tf32):
        return not has_channel_vectors  # cuDNN's tensor-core kernels would pad every tap
    # Without tensor cores, cuDNN's gradients are slow enough to pay for the copy.
    return problem.kind == "backward_data" or (problem.kind != "forward" and has_channel_vectors)
