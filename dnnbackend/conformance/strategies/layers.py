"""Cases for batch norm, pooling and LRN."""

import attrs
from hypothesis import strategies as st

from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.strategies.common import ANY_DATA, FINITE, Drawer, epsilons, sometimes
from dnnbackend.conformance.strategies.scope import EVERYTHING, SQUARE, Scope
from dnnbackend.ops import batch_norm, pooling
from dnnbackend.ops import lrn as lrn_ops
from dnnbackend.ops.activation import Activation
from dnnbackend.ops.lrn import LrnDescriptor, LrnMode
from dnnbackend.ops.pooling import PoolingDescriptor, PoolingMode
from dnnbackend.ops.problem import Feature
from dnnbackend.runtime.dtypes import int32
from dnnbackend.runtime.spec import Shape, TensorSpec

_FOR_STATISTICS = (*FINITE, Data.LARGE_MEAN)


def _normalised(d: Drawer) -> tuple[TensorSpec, TensorSpec | None, list[TensorSpec]]:
    """x, the side input, and the four parameters."""
    shape = d.image(2, 2, 0, 1, 3)
    side = d.tensor(shape) if d.has(Feature.SIDE_INPUT, 3) else None
    return d.tensor(shape), side, d.norm_parameters(shape)


def _total_activation(d: Drawer) -> Activation | None:
    """Outside its domain a root is NaN, which the sums would spread over the whole channel."""
    activation = d.activation()
    return (
        attrs.evolve(activation, gamma=2.0) if activation and activation.gamma % 1 else activation
    )


def batch_norm_inference(d: Drawer) -> Case:
    x, side, (scale, offset, mean, variance) = _normalised(d)
    settings = d.draw(epsilons), d.activation()
    return d.case(
        batch_norm.batch_norm_inference(x, scale, offset, mean, variance, side, *settings)
    )


def batch_norm_training(d: Drawer) -> Case:
    x, side, (scale, offset, *running) = _normalised(d)
    mean, variance = (None, None) if d.draw(sometimes(4)) else running
    settings = d.draw(epsilons), _total_activation(d)
    problem = batch_norm.batch_norm_training(x, scale, offset, mean, variance, side, *settings)
    return d.case(problem, _FOR_STATISTICS, factor=d.pick(0.1, 1.0, 0.75, 0.0))


def batch_norm_backward(d: Drawer) -> Case:
    x, side, (scale, offset, *statistics) = _normalised(d)
    frozen = d.has(Feature.FROZEN, 4)
    mean, variance = statistics if frozen else (None, None)
    saved_mean, saved_inv_std = (None, None) if frozen or d.draw(sometimes(4)) else statistics
    y = d.tensor(x.shape, writable=True) if d.draw(st.booleans()) else None
    given = x, d.tensor(x.shape), scale, offset, mean, variance, saved_mean, saved_inv_std, y, side
    problem = batch_norm.batch_norm_backward(*given, d.draw(epsilons), _total_activation(d), frozen)
    return d.case(problem, FINITE)


def _pooled(d: Drawer) -> tuple[Shape, PoolingDescriptor]:
    batch, channels, *beyond = d.image()
    largest = 2 if max(batch, channels, *beyond) > 1000 else 4
    window = tuple(min(d.pick(1, 2, 3, 3, 4), largest) for _ in beyond)
    stride = tuple(1 if Feature.STRIDE in d.scope.without else d.pick(1, 2, 2, 3) for _ in window)
    if SQUARE in d.scope.favoured and largest > 2:
        window, stride = (d.pick(1, 2, 3, 5, 7),) * len(window), stride[:1] * len(window)
    padded = d.has(Feature.PADDING)
    before = after = [d.pick(*range(size)) if padded else 0 for size in window]
    if padded and d.has(Feature.ASYMMETRIC, 3):
        after = [d.pick(*range(size)) for size in window]
    pads = tuple(zip(before, after, strict=True))
    sizes = [
        max(n - sum(pad), 1) + more - 1 for n, pad, more in zip(window, pads, beyond, strict=True)
    ]
    mode, ceil_mode = d.pick(PoolingMode.MAX, *PoolingMode), d.has(Feature.CEIL_MODE, 3)
    return (batch, channels, *sizes), PoolingDescriptor(mode, window, stride, pads, ceil_mode)


@st.composite
def pooling_shapes(draw: st.DrawFn, scope: Scope = EVERYTHING) -> tuple[Shape, PoolingDescriptor]:
    """The shape of x, and a descriptor that suits it."""
    return _pooled(Drawer(draw, scope))


def pool(d: Drawer) -> Case:
    shape, descriptor = _pooled(d)
    return d.case(pooling.pool(d.tensor(shape), descriptor))


def pool_training(d: Drawer) -> Case:
    shape, descriptor = _pooled(d)
    return d.case(pooling.pool_training(d.tensor(shape), descriptor), (Data.INTEGERS, *ANY_DATA))


def pool_backward(d: Drawer) -> Case:
    shape, descriptor = _pooled(d)
    pooled = descriptor.output_shape(shape)
    with_reserve = descriptor.mode == "max" and d.has(Feature.INDICES)
    reserve = d.tensor(pooled, int32, True) if with_reserve else None
    x, y, dy = d.tensor(shape), d.tensor(pooled, writable=True), d.tensor(pooled)
    return d.case(pooling.pool_backward(x, y, dy, reserve, descriptor), (Data.INTEGERS, *ANY_DATA))


lrn_descriptors = st.builds(
    LrnDescriptor,
    size=st.sampled_from([3, 5, 1, 2, 4, 9]),
    alpha=st.sampled_from([1.0, 1e-4, 0.3]),
    beta=st.sampled_from([0.75, 1.0, 0.5]),
    bias=st.sampled_from([1.0, 2.0, 0.25]),
    mode=st.sampled_from(LrnMode),
)


def _locally_normalised(d: Drawer) -> tuple[Shape, LrnDescriptor]:
    descriptor = d.draw(lrn_descriptors)
    return d.image(2) if descriptor.mode == LrnMode.WITHIN_CHANNEL else d.image(), descriptor


def lrn(d: Drawer) -> Case:
    shape, descriptor = _locally_normalised(d)
    return d.case(lrn_ops.lrn(d.tensor(shape), descriptor))


def lrn_backward(d: Drawer) -> Case:
    shape, descriptor = _locally_normalised(d)
    x, y, dy = d.tensor(shape), d.tensor(shape, writable=True), d.tensor(shape)
    return d.case(lrn_ops.lrn_backward(x, y, dy, descriptor), FINITE)
