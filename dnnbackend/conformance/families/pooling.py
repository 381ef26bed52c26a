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
from dnnbackend.ops.features import Feature
from dnnbackend.ops.pooling import PoolingDescriptor, PoolingMode, PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType, int32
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
    x, pooling = typical_image(dtype), PoolingDescriptor("max", 2)
    y = x.like(pooling.output_shape(x.shape))
    operands = (x, y, y) if operation == "pool_backward" else (x,)
    problem = describe(operation, *operands, pooling)
    for data in Data.NORMAL, Data.INTEGERS, Data.NON_FINITE:
        yield Case(problem, data=data)
    if operation == "pool_training":  # indices that do not fit in a byte
        yield Case(describe(operation, TensorSpec((1, 2, 18, 18), dtype), pooling))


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
