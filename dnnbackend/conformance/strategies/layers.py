"""Cases for batch norm, pooling and LRN."""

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
    sometimes,
    spatial_ranks,
)
from dnnbackend.ops import batch_norm, lrn, pooling
from dnnbackend.ops.lrn import LrnDescriptor, LrnMode
from dnnbackend.ops.pooling import PoolingDescriptor, PoolingMode
from dnnbackend.runtime.dtypes import int32
from dnnbackend.runtime.spec import Shape


@st.composite
def batch_norms(draw: st.DrawFn, kind: str) -> Case:
    shape = draw(images(st.sampled_from([2, 2, 0, 1, 3])))
    dtype, place = draw(floats), Placer(draw)
    scale, offset, *running = norm_parameters(place, shape, dtype)
    x, side = place(shape, dtype), place(shape, dtype) if draw(sometimes(3)) else None
    settings, absent = (draw(epsilons), draw(optional_activations)), (None, None)
    if kind == "inference":
        operands = x, scale, offset, running[0], running[1], side
        return place.case(batch_norm.batch_norm_inference(*operands, *settings))
    # Outside its domain a power is NaN, which the sums would spread over the whole channel.
    if settings[1] is not None and settings[1].gamma % 1:
        settings = settings[0], attrs.evolve(settings[1], gamma=2.0)
    if kind == "training":
        mean, variance = absent if draw(sometimes(4)) else running
        problem = batch_norm.batch_norm_training(x, scale, offset, mean, variance, side, *settings)
        return place.case(problem, True, factor=draw(st.sampled_from([0.1, 1.0, 0.0, 0.75])))
    frozen = draw(sometimes(4))
    mean, variance = running if frozen else absent
    saved = absent if frozen or draw(sometimes(4)) else (running[0], running[1])
    y = place(shape, dtype, True) if draw(st.booleans()) else None
    given: tuple[Any, ...] = x, place(shape, dtype), scale, offset, mean, variance, *saved, y, side
    return place.case(batch_norm.batch_norm_backward(*(given + settings + (frozen,))), True)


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
def poolings(draw: st.DrawFn, kind: str) -> Case:
    (shape, descriptor), dtype, place = draw(pooling_shapes()), draw(floats), Placer(draw)
    x = place(shape, dtype)
    if kind != "backward":
        describe = pooling.pool if kind == "forward" else pooling.pool_training
        return place.case(describe(x, descriptor))
    pooled = descriptor.output_shape(shape)
    with_reserve = descriptor.mode == "max" and draw(st.booleans())
    reserve = place(pooled, int32, True) if with_reserve else None
    y, dy = place(pooled, dtype, True), place(pooled, dtype)
    return place.case(pooling.pool_backward(x, y, dy, reserve, descriptor))


lrn_descriptors = st.builds(
    LrnDescriptor,
    size=st.sampled_from([3, 5, 1, 2, 4, 9]),
    alpha=st.sampled_from([1.0, 1e-4, 0.3]),
    beta=st.sampled_from([0.75, 1.0, 0.5]),
    bias=st.sampled_from([1.0, 2.0, 0.25]),
    mode=st.sampled_from(LrnMode),
)


@st.composite
def lrns(draw: st.DrawFn, kind: str) -> Case:
    descriptor, dtype, place = draw(lrn_descriptors), draw(floats), Placer(draw)
    shape = draw(images(st.just(2) if descriptor.mode == LrnMode.WITHIN_CHANNEL else spatial_ranks))
    x = place(shape, dtype)
    if kind == "forward":
        return place.case(lrn.lrn(x, descriptor))
    y, dy = place(shape, dtype, True), place(shape, dtype)
    return place.case(lrn.lrn_backward(x, y, dy, descriptor), True)
