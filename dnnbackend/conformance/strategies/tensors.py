"""Cases for activations and the small tensor operations."""

import numpy
from hypothesis import strategies as st

from dnnbackend.conformance.case import Case
from dnnbackend.conformance.strategies.common import (
    Placer,
    activations,
    any_shapes,
    floats,
    images,
    scales,
    sometimes,
)
from dnnbackend.ops import activation, batch_norm, composite, matmul, tensor
from dnnbackend.ops.problem import scaled_names
from dnnbackend.runtime.dtypes import (
    DTYPES,
    DType,
)
from dnnbackend.runtime.spec import Layout, TensorSpec

all_types = floats | st.sampled_from(DTYPES)


@st.composite
def activation_cases(draw: st.DrawFn, kind: str) -> Case:
    shape, dtype, place, function = (
        draw(any_shapes),
        draw(floats),
        Placer(draw),
        draw(activations()),
    )
    x = place(shape, dtype)
    if kind == "forward":
        return place.case(activation.activate(x, function))
    y, dy = place(shape, dtype, True), place(shape, dtype)
    return place.case(activation.activate_backward(x, y, dy, function))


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
    place = Placer(draw)
    x, scale = place(draw(any_shapes), draw(all_types)), draw(scales | st.just(100.0))
    layout, dtype = draw(st.none() | st.sampled_from(Layout)), draw(st.none() | all_types)
    problem = tensor.transform(x, layout, dtype, scaled_names({"scale": scale}))
    return place.case(problem, scale=scale)


@st.composite
def bias_additions(draw: st.DrawFn) -> Case:
    shape, dtype, place = draw(images(st.integers(0, 3))), draw(floats), Placer(draw)
    return place.case(composite.bias_add(place(shape, dtype), place.parameter(shape[1:2], dtype)))


@st.composite
def matmuls(draw: st.DrawFn, quantized: bool) -> Case:
    dtype, place = draw(floats), Placer(draw)
    rows, depth, columns = (draw(st.sampled_from([3, 8, 1, 17, 40, 16, 5, 0])) for _ in range(3))
    batch = draw(st.lists(st.integers(1, 3), max_size=2))

    def matrix(shape: list[int], dtype: DType) -> TensorSpec:
        if len(shape) == 2 and draw(sometimes(3)):
            return TensorSpec(shape, dtype, (1, max(shape[0], 1)))
        return place.parameter(shape, dtype)

    a = matrix([*batch, rows, depth], dtype)
    if quantized:
        w = matrix([depth, columns], draw(st.sampled_from(composite.QUANTIZED)))
        steps = place.parameter([columns], batch_norm.parameter_dtype(dtype))
        return place.case(composite.matmul_quantized(a, w, steps), True)
    other = [1 if draw(sometimes(3)) else size for size in batch[draw(st.integers(0, 2)) :]]
    return place.case(matmul.matmul(a, matrix([*other, depth, columns], dtype)), True)


@st.composite
def concatenations(draw: st.DrawFn) -> Case:
    shape, dtype, place = draw(images(st.integers(0, 3))), draw(all_types), Placer(draw)
    axis = draw(st.integers(0, len(shape) - 1))
    sizes = draw(st.lists(st.sampled_from([1, 3, 8, 0]), min_size=1, max_size=4))
    parts = [place((*shape[:axis], size, *shape[axis + 1 :]), dtype) for size in sizes]
    return place.case(composite.concatenate(*parts, axis))


@st.composite
def borders(draw: st.DrawFn, kind: str) -> Case:
    shape, dtype, place = draw(images()), draw(all_types), Placer(draw)
    amounts = tuple(draw(st.tuples(st.integers(0, 3), st.integers(0, 3))) for _ in shape[2:])
    problem = composite.pad(place(shape, dtype), amounts)
    if kind == "pad":
        return place.case(problem, value=draw(st.sampled_from([0, -1.5, -numpy.inf, 300])))
    return place.case(composite.slice_(place(problem.y.shape, dtype), amounts))
