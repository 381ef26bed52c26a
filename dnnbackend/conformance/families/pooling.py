"""Checks of pooling."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import attrs

from dnnbackend.conformance.bounds.model import EXACT, Context, Errors, sum_error
from dnnbackend.conformance.case import ANY_DATA, Case, Data, typical_image
from dnnbackend.conformance.registry import Adjoint, Checks, register_checks
from dnnbackend.conformance.scope import SQUARE
from dnnbackend.ops import pooling as ops
from dnnbackend.ops.convolution import filter_reach
from dnnbackend.ops.features import Feature
from dnnbackend.ops.pooling import PoolingDescriptor, PoolingMode, PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType, float32, int32
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.support.describing import describe

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


def draw_shape(d: CaseBuilder) -> tuple[Shape, PoolingDescriptor]:
    """The shape of x, and a descriptor that suits it."""
    batch, channels, *beyond = d.image()
    largest = 2 if max(batch, channels, *beyond) > 1000 else 4
    window = tuple(min(d.pick(1, 2, 3, 3, 4), largest) for _ in beyond)
    stride = tuple(1 if Feature.STRIDE in d.scope.without else d.pick(1, 2, 2, 3) for _ in window)
    if SQUARE in d.scope.favoured and largest > 2:
        window, stride = (d.pick(1, 2, 3, 5, 7),) * len(window), stride[:1] * len(window)
    is_dilated = largest > 2 and d.has(ops.POOLING_DILATION, 5) and d.flag()
    dilation = tuple(d.pick(2, 1, 3) if is_dilated else 1 for _ in window)
    reach = filter_reach(window, dilation)
    padded = d.has(Feature.PADDING)
    before = after = [d.pick(*range(size)) if padded else 0 for size in reach]
    if padded and d.has(Feature.ASYMMETRIC, 3):
        after = [d.pick(*range(size)) for size in reach]
    pads = tuple(zip(before, after, strict=True))
    # No axis is shorter than its dilation, so that every window holds something of x.
    axes = zip(reach, pads, dilation, beyond, strict=True)
    sizes = [max(n - sum(pad), gap) + more - 1 for n, pad, gap, more in axes]
    mode, ceil_mode = d.pick(PoolingMode.MAX, *PoolingMode), d.has(Feature.CEIL_MODE, 3)
    pooling = PoolingDescriptor(
        mode, window, stride, pads, ceil_mode, dilation if is_dilated else 1
    )
    return (batch, channels, *sizes), pooling


def _draw(d: CaseBuilder) -> Case:
    shape, descriptor = draw_shape(d)
    return d.case(ops.pool(d.tensor(shape), descriptor))


def _draw_training(d: CaseBuilder) -> Case:
    shape, descriptor = draw_shape(d)
    return d.case(ops.pool_training(d.tensor(shape), descriptor), (Data.INTEGERS, *ANY_DATA))


def _draw_backward(d: CaseBuilder) -> Case:
    shape, descriptor = draw_shape(d)
    pooled = descriptor.output_shape(shape)
    with_reserve = descriptor.mode == "max" and d.has(Feature.INDICES)
    reserve = d.tensor(pooled, int32, True) if with_reserve else None
    x, y, dy = d.tensor(shape), d.tensor(pooled, writable=True), d.tensor(pooled)
    return d.case(ops.pool_backward(x, y, dy, reserve, descriptor), (Data.INTEGERS, *ANY_DATA))


def _fixed(operation: str, dtype: DType) -> Iterator[Case]:
    def stated(x: TensorSpec, pooling: PoolingDescriptor) -> Problem:
        y = x.like(pooling.output_shape(x.shape))
        return describe(operation, *((x, y, y) if operation == "pool_backward" else (x,)), pooling)

    x, pooling = typical_image(dtype), PoolingDescriptor("max", 2)
    for data in Data.NORMAL, Data.INTEGERS, Data.NON_FINITE:
        yield Case(stated(x, pooling), data=data)
    if operation == "pool_training":  # indices that do not fit in a byte
        yield Case(stated(TensorSpec((1, 2, 18, 18), dtype), pooling))
    if dtype == float32:
        for mode in "max", "average":
            yield Case(stated(x, PoolingDescriptor(mode, 3, 2, 1, True, dilation=(2, 3))))


def _bound(problem: PoolingProblem, given: Context) -> Errors:
    count = math.prod(problem.pooling.window) + 1
    if problem.kind == "backward":
        magnitude = given.oracle(problem, dy=abs(given.dy))["dx"]
        return {"dx": sum_error(count, magnitude, problem.dtype)}
    if problem.pooling.mode == "max":
        return {"y": EXACT, "indices": EXACT}
    return {"y": sum_error(count, given.magnitudes(problem)["y"], problem.dtype)}


def _plain_forward(problem: PoolingProblem) -> Problem:
    unused = dict.fromkeys(("indices", "dy", "dx"))
    return problem.with_operands({"y": problem.y.like(), **unused}, kind="forward")


register_checks(ops.POOL, Checks(_draw, _bound, partial(_fixed, "pool"), has_windows=True))
register_checks(
    ops.POOL_TRAINING,
    Checks(_draw_training, _bound, partial(_fixed, "pool_training"), has_windows=True),
)
register_checks(
    ops.POOL_BACKWARD,
    Checks(
        _draw_backward,
        _bound,
        partial(_fixed, "pool_backward"),
        forward=lambda problem: attrs.evolve(problem, kind="training"),
        adjoint=Adjoint("dx", "x", _plain_forward),
        has_windows=True,
    ),
)
