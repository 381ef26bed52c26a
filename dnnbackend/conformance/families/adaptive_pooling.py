"""Checks of adaptive pooling."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from dnnbackend.conformance.bounds.model import EXACT, Context, Errors, sum_error
from dnnbackend.conformance.case import ANY_DATA, Case, Data, typical_image
from dnnbackend.conformance.families.resize import draw_shapes
from dnnbackend.conformance.registry import Adjoint, Checks, register_checks
from dnnbackend.ops import adaptive_pooling as ops
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingProblem
from dnnbackend.ops.features import Feature
from dnnbackend.ops.pooling import PoolingMode
from dnnbackend.runtime.dtypes import DType, int32
from dnnbackend.runtime.spec import TensorSpec

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


def _stated(
    kind: str, mode: str, x: TensorSpec, y: TensorSpec, dy: TensorSpec, reserve: TensorSpec | None
) -> AdaptivePoolingProblem:
    if kind == "backward":
        reserve = reserve if mode == "max" else None
        return ops.adaptive_pool_backward(x, y, dy, reserve, mode, y.shape[2:])
    describe = ops.adaptive_pool_training if kind == "training" else ops.adaptive_pool
    return describe(x, mode, y.shape[2:])


def _draw(kind: str, d: CaseBuilder) -> Case:
    pooled, x = draw_shapes(d)
    if d.sometimes(4):
        pooled = (*x[:2], *[1] * len(x[2:]))
    reserve = d.tensor(pooled, int32, writable=True) if d.has(Feature.INDICES) else None
    operands = d.tensor(x), d.tensor(pooled, writable=True), d.tensor(pooled), reserve
    return d.case(_stated(kind, d.pick("max", "average"), *operands), (Data.INTEGERS, *ANY_DATA))


def _fixed(kind: str, dtype: DType) -> Iterator[Case]:
    image, small = typical_image(dtype), TensorSpec((1, 2, 5, 2), dtype)
    for x, size, mode, data in (
        (image, (1, 1), "average", Data.NORMAL),
        (image, (1, 1), "max", Data.INTEGERS),
        (small, (3, 3), "average", Data.NORMAL),  # windows that overlap, differ and repeat
        (small, (3, 3), "max", Data.INTEGERS),
        (image, (3, 2), "max", Data.NON_FINITE),
        (image.like((1, 2, 48, 48)), (1, 1), "average", Data.LARGE_MEAN),  # for a 16-bit sum
    ):
        y = x.like((*x.shape[:2], *size))
        yield Case(_stated(kind, mode, x, y, y, y.like(dtype=int32)), data=data)


def _terms(problem: AdaptivePoolingProblem) -> int:
    """The most elements in a window, or the most windows over an element."""
    sizes = [each[::-1] for each in problem.sizes] if problem.kind == "backward" else problem.sizes
    return math.prod(-(-old // new) + (old % new > 0) for old, new in sizes)


def _bound(problem: AdaptivePoolingProblem, given: Context) -> Errors:
    count = _terms(problem) + len(problem.sizes)  # each axis may have its own divisor
    if problem.kind == "backward":
        magnitude = given.oracle(problem, dy=abs(given.dy))["dx"]
        return {"dx": sum_error(count, magnitude, problem.dtype)}
    if problem.mode == PoolingMode.MAX:
        return {"y": EXACT, "indices": EXACT}
    return {"y": sum_error(count, given.magnitudes(problem)["y"], problem.dtype)}


def _plain_forward(problem: AdaptivePoolingProblem) -> AdaptivePoolingProblem:
    return ops.adaptive_pool(problem.x, problem.mode, problem.y.shape[2:])


def _checks(kind: str, **more: Any) -> Checks:
    return Checks(partial(_draw, kind), _bound, partial(_fixed, kind), terms=_terms, **more)


register_checks(ops.ADAPTIVE_POOL, _checks("forward"))
register_checks(ops.ADAPTIVE_POOL_TRAINING, _checks("training"))
register_checks(
    ops.ADAPTIVE_POOL_BACKWARD,
    _checks(
        "backward",
        forward=lambda problem: attrs.evolve(problem, kind="training"),
        adjoint=Adjoint("dx", "x", _plain_forward),
    ),
)
