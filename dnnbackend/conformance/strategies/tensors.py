"""Cases for activations and the small tensor operations."""

import math

import attrs
from hypothesis import strategies as st

from dnnbackend.conformance.case import Case
from dnnbackend.conformance.strategies.common import FINITE, Drawer, activations, sometimes
from dnnbackend.ops import activation, composite, tensor
from dnnbackend.ops import matmul as matmul_ops
from dnnbackend.ops.batch_norm import parameter_dtype
from dnnbackend.ops.problem import Feature, scaled_names
from dnnbackend.runtime.dtypes import DTYPES, DType
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec


def _any_shape(d: Drawer) -> Shape:
    shape = d.image(2, 0, 1, 3)
    return shape[: d.pick(0, 1)] if d.draw(sometimes(8)) else shape


def activate(d: Drawer) -> Case:
    return d.case(activation.activate(d.tensor(_any_shape(d)), d.draw(activations())))


def activate_backward(d: Drawer) -> Case:
    shape = _any_shape(d)
    x, y, dy = d.tensor(shape), d.tensor(shape, writable=True), d.tensor(shape)
    return d.case(activation.activate_backward(x, y, dy, d.draw(activations())))


def elementwise(d: Drawer) -> Case:
    shape = other = _any_shape(d)
    if d.has(Feature.BROADCAST):
        other = tuple(d.pick(size, 1) for size in shape[d.pick(0, 0, 1) :])
    a, b = d.draw(st.permutations([d.tensor(shape), d.tensor(other)]))
    values = {"a_scale": d.scale(), "b_scale": d.scale()}
    problem = tensor.elementwise(a, b, d.pick(*tensor.ElementwiseOperation), scaled_names(values))
    return attrs.evolve(d.case(problem), values=values)


def transform(d: Drawer) -> Case:
    x, scale = d.tensor(_any_shape(d)), 100.0 if d.has(Feature.SCALED, 5) else d.scale()
    layout, dtype = d.pick(None, *Layout), d.pick(None, None, *DTYPES)
    return d.case(tensor.transform(x, layout, dtype, scaled_names({"scale": scale})), scale=scale)


def bias_add(d: Drawer) -> Case:
    shape = d.image(2, 0, 1, 3)
    return d.case(composite.bias_add(d.tensor(shape), d.parameter(shape[1:2])))


def _matrix(d: Drawer, shape: list[int], dtype: DType | None = None) -> TensorSpec:
    if len(shape) == 2 and d.has(Feature.STRIDED, 3):
        return TensorSpec(shape, d.dtype if dtype is None else dtype, (1, max(shape[0], 1)))
    return d.parameter(shape, dtype)


def _product_sizes(d: Drawer) -> tuple[list[int], int, int, int]:
    rows, depth, columns = d.thin([d.pick(1, 3, 8, 17, 40, 16, 5, 3, 8, 17, 0) for _ in range(3)])
    return [d.pick(1, 2, 3) for _ in range(d.rank(0, 0, 1, 2))], rows, depth, columns


def matmul(d: Drawer) -> Case:
    batch, rows, depth, columns = _product_sizes(d)
    other = [d.pick(n, 1) for n in batch[d.pick(0, 1, 2) :]] if d.has(Feature.BROADCAST) else batch
    a, b = _matrix(d, [*batch, rows, depth]), _matrix(d, [*other, depth, columns])
    return d.case(matmul_ops.matmul(a, b), FINITE)


def matmul_quantized(d: Drawer) -> Case:
    batch, rows, depth, columns = _product_sizes(d)
    x, w = (
        _matrix(d, [*batch, rows, depth]),
        _matrix(d, [depth, columns], d.pick(*composite.QUANTIZED)),
    )
    scales = d.parameter([columns], parameter_dtype(d.dtype))
    return d.case(composite.matmul_quantized(x, w, scales), FINITE)


def concatenate(d: Drawer) -> Case:
    shape = d.image(2, 0, 1, 3)
    axis = d.pick(1, *range(len(shape)))
    sizes = [d.pick(1, 3, 8, 0) for _ in range(d.pick(1, 2, 3, 4))]
    parts = [d.tensor((*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]
    return d.case(composite.concatenate(*parts, axis))


def _padding(d: Drawer) -> composite.BorderProblem:
    shape = d.image()
    widths = (0, 1) if max(shape) > 1000 else (0, 1, 2, 3)
    return composite.pad(d.tensor(shape), [(d.pick(*widths), d.pick(*widths)) for _ in shape[2:]])


def pad(d: Drawer) -> Case:
    return d.case(_padding(d), value=d.pick(0, -1.5, -math.inf, 300))


def slice_(d: Drawer) -> Case:
    padding = _padding(d)
    return d.case(composite.slice_(d.tensor(padding.y.shape), padding.amounts))
