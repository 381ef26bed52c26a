"""Cases for convolution in all its forms."""

from typing import Any

import attrs
from hypothesis import strategies as st

from dnnbackend.conformance.case import Case
from dnnbackend.conformance.strategies.common import (
    FINITE,
    Drawer,
    batches,
    channel_counts,
    epsilons,
    sometimes,
)
from dnnbackend.conformance.strategies.scope import EVERYTHING, SQUARE, Scope
from dnnbackend.ops import bias, composite, convolution, fused_convolution
from dnnbackend.ops.batch_norm import parameter_dtype
from dnnbackend.ops.convolution import ConvolutionDescriptor, filter_reach
from dnnbackend.ops.problem import Feature, scaled_names
from dnnbackend.runtime.dtypes import float32, int8
from dnnbackend.runtime.spec import Shape

Shapes = tuple[Shape, Shape, ConvolutionDescriptor]


def _shapes(d: Drawer, grouped: bool = True) -> Shapes:
    rank, groups = d.rank(), d.pick(2, 3, 8) if grouped and d.has(Feature.GROUPS, 3) else 1

    def each_axis(*choices: int, on: bool = True) -> Shape:
        if SQUARE in d.scope.favoured:
            return (d.pick(*choices) if on else choices[0],) * rank
        return tuple(d.pick(*choices) if on else choices[0] for _ in range(rank))

    wide = SQUARE in d.scope.favoured and rank < 3
    window = each_axis(1, 3, 5, 3, 7) if wide else each_axis(1, 3, 2, 3, 3 if rank == 3 else 4)
    stride = each_axis(1, 2, 2, 3, on=d.has(Feature.STRIDE))
    dilation = each_axis(1, 2, 2, 3, on=d.has(Feature.DILATION, 4))
    before = after = each_axis(0, 1, 1, 2, on=(padded := d.has(Feature.PADDING)))
    same = padded and d.has(Feature.ASYMMETRIC, 6)
    if padded and d.has(Feature.ASYMMETRIC, 3):
        after = each_axis(0, 1, 2, 3)
    padding: Any = "same" if same else tuple(zip(before, after, strict=True))
    conv = ConvolutionDescriptor(padding, stride, dilation, groups, d.has(Feature.FLIP, 6))

    per_group = channel_counts if groups == 1 else st.sampled_from([1, 2, 4])
    free = [d.draw(batches), d.draw(per_group), d.draw(per_group), *each_axis(1, 4, 5, 2, 7, 3, 6)]
    if groups == 1 and rank < 3:
        free = d.thin(free)
        window = (1,) * (rank - 1) + (min(window[-1], 2),) if max(free) > 1000 else window
    batch, channels, filters, *beyond = free
    axes = zip(filter_reach(window, dilation), before, after, beyond, strict=True)
    sizes = [max(reach - low - high, 1) + extra - 1 for reach, low, high, extra in axes]
    return (batch, channels * groups, *sizes), (filters * groups, channels, *window), conv


@st.composite
def convolution_shapes(draw: st.DrawFn, scope: Scope = EVERYTHING) -> Shapes:
    """The shapes of x and w, and a descriptor that suits them."""
    return _shapes(Drawer(draw, scope))


def convolve(d: Drawer) -> Case:
    x, w, conv = _shapes(d)
    return d.case(convolution.convolve(d.tensor(x), d.tensor(w), conv))


# Kernels may multiply the gaps of a stride by zero, so a NaN's reach in a gradient is not defined.


def convolve_backward_data(d: Drawer) -> Case:
    x, w, conv = _shapes(d)
    dy = d.tensor(conv.output_shape(x, w))
    return d.case(convolution.convolve_backward_data(dy, d.tensor(w), conv, x), FINITE)


def convolve_backward_filter(d: Drawer) -> Case:
    x, w, conv = _shapes(d)
    dy, accumulate = d.tensor(conv.output_shape(x, w)), d.has(Feature.ACCUMULATE, 3)
    return d.case(
        convolution.convolve_backward_filter(d.tensor(x), dy, conv, w, accumulate), FINITE
    )


def convolve_backward_bias(d: Drawer) -> Case:
    dy = d.tensor(d.image(2, 0, 1, 3))
    return d.case(bias.convolve_backward_bias(dy, d.has(Feature.ACCUMULATE, 3)))


def fused_convolve(d: Drawer) -> Case:
    x, w, conv = _shapes(d)
    y, integer = conv.output_shape(x, w), d.dtype == int8
    biased = Feature.BIAS not in d.scope.without and not d.draw(sometimes(3))
    bias = d.parameter(y[1:2], float32 if integer else d.dtype) if biased else None
    epsilon = d.draw(epsilons) if d.has(Feature.BATCH_NORM, 3) else None
    scale, offset, mean, variance = d.norm_parameters(y) if epsilon else [None] * 4
    side = d.tensor(y) if d.has(Feature.SIDE_INPUT) else None
    values = {"conv_scale": 0.002 if integer else 1.0, "side_scale": 1.0}
    if d.draw(st.booleans()):
        values = {"conv_scale": d.scale(), "side_scale": d.scale() if side else 1.0}
    operands = d.tensor(x), d.tensor(w), bias, scale, offset, mean, variance, side
    settings = conv, epsilon, d.activation(), scaled_names(values)
    problem = fused_convolution.fused_convolve(*operands, *settings)
    return attrs.evolve(d.case(problem), values=values)


def separable_convolve(d: Drawer) -> Case:
    x, w, conv = _shapes(d, grouped=False)
    middle = x[1] * d.pick(1, 2)
    depthwise = d.tensor((middle, 1, *w[2:]))
    pointwise = d.tensor((w[0], middle, *[1] * (len(x) - 2)))
    return d.case(composite.separable_convolve(d.tensor(x), depthwise, pointwise, conv), FINITE)


def convolve_quantized(d: Drawer) -> Case:
    x, w, conv = _shapes(d)
    stored = d.tensor(w, d.pick(*composite.QUANTIZED))
    scales = d.parameter(w[:1], parameter_dtype(d.dtype))
    return d.case(composite.convolve_quantized(d.tensor(x), stored, scales, conv))
