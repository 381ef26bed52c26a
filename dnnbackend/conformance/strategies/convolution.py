"""Cases for convolution in all its forms."""

from typing import Any

import attrs
from hypothesis import strategies as st

from dnnbackend.conformance.case import Case
from dnnbackend.conformance.strategies.common import (
    Placer,
    batches,
    channel_counts,
    epsilons,
    floats,
    images,
    norm_parameters,
    optional_activations,
    scales,
    sometimes,
    spatial_ranks,
)
from dnnbackend.ops import batch_norm, bias, composite, convolution, fused_convolution
from dnnbackend.ops.convolution import ConvolutionDescriptor, filter_reach
from dnnbackend.ops.problem import scaled_names
from dnnbackend.runtime.dtypes import (
    DType,
    float32,
    int8,
)
from dnnbackend.runtime.spec import Shape


@st.composite
def convolution_shapes(draw: st.DrawFn) -> tuple[Shape, Shape, ConvolutionDescriptor]:
    """The shapes of x and w, and a descriptor that suits them."""
    rank, groups = draw(spatial_ranks), draw(st.sampled_from([1, 1, 1, 2, 3, 8]))

    def each_axis(low: int, high: int) -> Shape:
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    window = each_axis(1, 3 if rank == 3 else 4)
    stride = each_axis(1, 3 if draw(st.booleans()) else 1)
    dilation = each_axis(1, 3 if draw(sometimes(4)) else 1)
    before = each_axis(0, 2 if draw(st.booleans()) else 0)
    after = each_axis(0, 3) if draw(sometimes(5)) else before
    axes = zip(filter_reach(window, dilation), before, after, each_axis(0, 6), strict=True)
    sizes = [max(reach - low - high, 1) + extra for reach, low, high, extra in axes]
    padding: Any = "same" if draw(sometimes(8)) else tuple(zip(before, after, strict=True))
    conv = ConvolutionDescriptor(padding, stride, dilation, groups, draw(sometimes(6)))
    per_group = channel_counts if groups == 1 else st.sampled_from([1, 2, 4])
    channels, filters = draw(per_group), draw(per_group)
    return (draw(batches), channels * groups, *sizes), (filters * groups, channels, *window), conv


@st.composite
def convolutions(draw: st.DrawFn, kind: str, dtypes: st.SearchStrategy[DType] = floats) -> Case:
    (x, w, conv), dtype, place = draw(convolution_shapes()), draw(dtypes), Placer(draw)
    if kind == "forward":
        return place.case(convolution.convolve(place(x, dtype), place(w, dtype), conv))
    dy = place(conv.output_shape(x, w), dtype)
    if kind == "backward_data":
        problem = convolution.convolve_backward_data(dy, place(w, dtype), conv, x)
    else:
        accumulate = draw(sometimes(3))
        problem = convolution.convolve_backward_filter(place(x, dtype), dy, conv, w, accumulate)
    # Kernels may multiply the gaps of a stride by zero, so a NaN's reach is not defined.
    return place.case(problem, finite=True)


@st.composite
def fused_convolutions(draw: st.DrawFn, dtypes: st.SearchStrategy[DType] = floats) -> Case:
    (x, w, conv), dtype, place = draw(convolution_shapes()), draw(dtypes), Placer(draw)
    y = conv.output_shape(x, w)
    bias_dtype = float32 if dtype == int8 else dtype
    bias = None if draw(sometimes(3)) else place.parameter(y[1:2], bias_dtype)
    epsilon = draw(epsilons) if draw(sometimes(3)) else None
    scale, offset, mean, variance = norm_parameters(place, y, dtype) if epsilon else [None] * 4
    side = place.optional(y, dtype)
    values = {"conv_scale": 0.002 if dtype == int8 else 1.0, "side_scale": 1.0}
    if draw(sometimes(3)):
        values = {"conv_scale": draw(scales), "side_scale": draw(scales) if side else 1.0}
    operands = place(x, dtype), place(w, dtype), bias, scale, offset, mean, variance, side
    settings = conv, epsilon, draw(optional_activations), scaled_names(values)
    return place.case(fused_convolution.fused_convolve(*operands, *settings), False, **values)


@st.composite
def bias_gradients(draw: st.DrawFn) -> Case:
    place = Placer(draw)
    dy = place(draw(images(st.integers(0, 3))), draw(floats))
    return place.case(bias.convolve_backward_bias(dy, draw(sometimes(3))))


@st.composite
def separable_convolutions(draw: st.DrawFn) -> Case:
    (x, w, conv), dtype, place = draw(convolution_shapes()), draw(floats), Placer(draw)
    middle = x[1] * draw(st.integers(1, 2))
    depthwise = place((middle, 1, *w[2:]), dtype)
    pointwise = place((w[0], middle, *[1] * (len(x) - 2)), dtype)
    conv = attrs.evolve(conv, groups=1)
    return place.case(
        composite.separable_convolve(place(x, dtype), depthwise, pointwise, conv), True
    )


@st.composite
def quantized_convolutions(draw: st.DrawFn) -> Case:
    (x, w, conv), dtype, place = draw(convolution_shapes()), draw(floats), Placer(draw)
    stored = place(w, draw(st.sampled_from(composite.QUANTIZED)))
    steps = place.parameter(w[:1], batch_norm.parameter_dtype(dtype))
    return place.case(composite.convolve_quantized(place(x, dtype), stored, steps, conv))
