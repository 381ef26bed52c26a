"""Hypothesis strategies for descriptors and cases. `CASES` has one for each operation."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
from hypothesis import strategies as st

from dnnbackend.conformance.case import Case, Data
from dnnbackend.ops import activation, batch_norm, convolution, fused_convolution, pooling, tensor
from dnnbackend.ops.activation import Activation, ActivationMode
from dnnbackend.ops.convolution import ConvolutionDescriptor, filter_reach
from dnnbackend.ops.pooling import PoolingDescriptor, PoolingMode
from dnnbackend.ops.problem import Problem, scaled_names
from dnnbackend.runtime.dtypes import (
    DTYPES,
    DType,
    bfloat16,
    float16,
    float32,
    float64,
    int8,
)
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec, packed_strides

floats = st.sampled_from([float32, float16, bfloat16, float64])
batches = st.sampled_from([1, 2, 3, 1, 2, 3, 2, 5, 2, 0])
# Multiples of 8 reach vectorised and tensor-core kernels.
channel_counts = st.sampled_from([1, 2, 3, 8, 5, 16, 4])
scales = st.sampled_from([1.0, 1.0, 0.5, -2.0, 0.01])
epsilons = st.sampled_from([1e-5, 1e-3, 1e-8])


def sometimes(one_in: int) -> st.SearchStrategy[bool]:
    return st.sampled_from([False] * (one_in - 1) + [True])


@st.composite
def strided_specs(draw: st.DrawFn, shape: Shape, dtype: DType, writable: bool) -> TensorSpec:
    """Permuted, with gaps, reversed, unaligned and, for an input, broadcast."""
    strides, step = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        factor = draw(st.sampled_from([1, 1, 1, 2, -1] + [0] * (not writable)))
        strides[axis] = step * factor
        step *= max(shape[axis], 1) * max(abs(factor), 1)
    return TensorSpec(shape, dtype, strides, aligned=not draw(sometimes(3)))


class Placer:
    """Gives one case's operands their strides: all in one layout, or each its own way."""

    def __init__(self, draw: st.DrawFn) -> None:
        self.draw = draw
        self.style = draw(st.sampled_from([*Layout, *Layout, "mixed", "strided"]))

    def __call__(self, shape: Sequence[int], dtype: DType, writable: bool = False) -> TensorSpec:
        if self.style == "strided" and self.draw(st.booleans()):
            return self.draw(strided_specs(tuple(shape), dtype, writable))
        layout = (
            self.style if isinstance(self.style, Layout) else self.draw(st.sampled_from(Layout))
        )
        return TensorSpec(shape, dtype, packed_strides(shape, layout))

    def parameter(self, shape: Sequence[int], dtype: DType) -> TensorSpec:
        return self(shape, dtype, True) if self.style == "strided" else TensorSpec(shape, dtype)

    def optional(self, shape: Sequence[int], dtype: DType) -> TensorSpec | None:
        return self(shape, dtype) if self.draw(st.booleans()) else None

    def case(self, problem: Problem, finite: bool = False, **values: Any) -> Case:
        """Places the outputs too, sometimes over an input, and draws the data."""
        draw, first = self.draw, problem.outputs[0]
        if not isinstance(self.style, Layout):
            outputs = zip(problem.output_names, problem.outputs, strict=True)
            problem = problem.with_outputs({n: self(s.shape, s.dtype, True) for n, s in outputs})
        reusable = [
            name
            for name, spec in problem.operands.items()
            if name in problem.signature.reusable
            and (spec.shape, spec.dtype) == (first.shape, first.dtype)
            and not spec.overlaps_itself()
        ]
        in_place = bool(reusable) and draw(sometimes(4))
        reuses = draw(st.sampled_from(reusable)) if in_place else None
        if reuses:
            output = {problem.output_names[0]: problem.operands[reuses]}
            problem = attrs.evolve(problem.with_outputs(output), in_place=True)
        kinds = [Data.NORMAL, Data.INTEGERS, Data.NORMAL] + [Data.NON_FINITE] * (not finite)
        return Case(
            problem, values, draw(st.sampled_from(kinds)), draw(st.integers(0, 999)), reuses
        )


@st.composite
def activations(draw: st.DrawFn) -> Activation:
    mode = draw(st.sampled_from([ActivationMode.RELU, *ActivationMode]))
    default = Activation(mode)
    if draw(st.booleans()) and mode != ActivationMode.POWER:
        return default
    choices = {"alpha": [0.25, 2.0], "beta": [0.5, -1.5], "gamma": [2.0, 3.0, 0.5]}
    used = [name for name in choices if getattr(default, name) or mode == ActivationMode.POWER]
    return Activation(mode, **{name: draw(st.sampled_from(choices[name])) for name in used})


optional_activations = st.sampled_from([None, Activation("relu")]) | activations()
spatial_ranks = st.sampled_from([2, 2, 2, 1, 3])


@st.composite
def images(draw: st.DrawFn, ranks: st.SearchStrategy[int] = spatial_ranks) -> Shape:
    sizes = [draw(st.integers(1, 8)) for _ in range(draw(ranks))]
    return (draw(batches), draw(channel_counts), *sizes)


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


def norm_parameters(place: Placer, shape: Shape, dtype: DType) -> list[TensorSpec]:
    """Scale, offset, mean and variance."""
    each = shape[1:] if place.draw(sometimes(4)) else shape[1:2]
    return [place.parameter(each, batch_norm.parameter_dtype(dtype)) for _ in range(4)]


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
def batch_norm_inferences(draw: st.DrawFn) -> Case:
    shape = draw(images(st.sampled_from([2, 2, 0, 1, 3])))
    dtype, place = draw(floats), Placer(draw)
    scale, offset, mean, variance = norm_parameters(place, shape, dtype)
    side = place(shape, dtype) if draw(sometimes(3)) else None
    operands = place(shape, dtype), scale, offset, mean, variance, side
    settings = draw(epsilons), draw(optional_activations)
    return place.case(batch_norm.batch_norm_inference(*operands, *settings))


@st.composite
def pooling_shapes(draw: st.DrawFn) -> tuple[Shape, PoolingDescriptor]:
    """The shape of x, and a descriptor that suits it."""
    window = tuple(draw(st.integers(1, 4)) for _ in range(draw(spatial_ranks)))
    stride = tuple(draw(st.integers(1, 3)) for _ in window)
    before = [draw(st.integers(0, size - 1)) for size in window]
    after = [draw(st.integers(0, size - 1)) for size in window] if draw(sometimes(4)) else before
    pads = tuple(zip(before, after, strict=True))
    sizes = [
        max(n - sum(pad), 1) + draw(st.integers(0, 7)) for n, pad in zip(window, pads, strict=True)
    ]
    mode, ceil_mode = draw(st.sampled_from(PoolingMode)), draw(sometimes(3))
    descriptor = PoolingDescriptor(mode, window, stride, pads, ceil_mode)
    return (draw(batches), draw(channel_counts), *sizes), descriptor


@st.composite
def poolings(draw: st.DrawFn) -> Case:
    (shape, descriptor), place = draw(pooling_shapes()), Placer(draw)
    return place.case(pooling.pool(place(shape, draw(floats)), descriptor))


any_shapes = images(st.integers(0, 3)) | st.lists(st.integers(1, 9), max_size=2).map(tuple)


@st.composite
def activation_cases(draw: st.DrawFn) -> Case:
    place = Placer(draw)
    x = place(draw(any_shapes), draw(floats))
    return place.case(activation.activate(x, draw(activations())))


@st.composite
def elementwise_cases(draw: st.DrawFn) -> Case:
    shape, dtype, place = draw(any_shapes), draw(floats), Placer(draw)
    other = [1 if draw(sometimes(3)) else size for size in shape[draw(sometimes(4)) :]]
    a, b = draw(st.permutations([place(shape, dtype), place(other, dtype)]))
    values = {"a_scale": draw(scales), "b_scale": draw(scales)}
    operation = draw(st.sampled_from(tensor.ElementwiseOperation))
    return place.case(tensor.elementwise(a, b, operation, scaled_names(values)), False, **values)


@st.composite
def transforms(draw: st.DrawFn) -> Case:
    place, types = Placer(draw), floats | st.sampled_from(DTYPES)
    x, scale = place(draw(any_shapes), draw(types)), draw(scales | st.just(100.0))
    layout, dtype = draw(st.none() | st.sampled_from(Layout)), draw(st.none() | types)
    problem = tensor.transform(x, layout, dtype, scaled_names({"scale": scale}))
    return place.case(problem, scale=scale)


CASES: dict[str, Callable[[], st.SearchStrategy[Case]]] = {
    "convolve": lambda: convolutions("forward"),
    "convolve_backward_data": lambda: convolutions("backward_data"),
    "convolve_backward_filter": lambda: convolutions("backward_filter"),
    "fused_convolve": fused_convolutions,
    "convolve_int8": lambda: convolutions("forward", st.just(int8)),
    "fused_convolve_int8": lambda: fused_convolutions(st.just(int8)),
    "batch_norm_inference": batch_norm_inferences,
    "pool": poolings,
    "activate": activation_cases,
    "elementwise": elementwise_cases,
    "transform": transforms,
}
