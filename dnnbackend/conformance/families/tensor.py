"""Checks of elementwise arithmetic and of copies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs

from dnnbackend.conformance.bounds.model import Context, Errors, rounding, roundoff
from dnnbackend.conformance.case import Case, typical_image
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import tensor as ops
from dnnbackend.ops.features import Feature
from dnnbackend.ops.problem import Problem, scaled_names
from dnnbackend.runtime.dtypes import DTYPES, DType, accumulator
from dnnbackend.runtime.spec import Layout
from dnnbackend.support.describing import describe

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


def _draw_elementwise(d: CaseBuilder) -> Case:
    shape = other = d.any_shape()
    if d.has(Feature.BROADCAST):
        other = tuple(d.pick(size, 1) for size in shape[d.pick(0, 0, 1) :])
    a, b = d.shuffled(d.tensor(shape), d.tensor(other))
    values = {"a_scale": d.scale(), "b_scale": d.scale()}
    problem = ops.elementwise(a, b, d.pick(*ops.ElementwiseOperation), scaled_names(values))
    return attrs.evolve(d.case(problem), values=values)


def _fixed_elementwise(dtype: DType) -> Iterator[Case]:
    yield Case(describe("elementwise", "add", typical_image(dtype), typical_image(dtype)))


def _bound_elementwise(problem: Problem, given: Context) -> Errors:
    a, b = abs(given.a_scale * given.a), abs(given.b_scale * given.b)
    return {"y": 4 * roundoff(accumulator(problem.dtype)) * (a + b + a * b)}


def _draw_transform(d: CaseBuilder) -> Case:
    x, scale = d.tensor(d.any_shape()), 100.0 if d.has(Feature.SCALED, 5) else d.scale()
    layout, dtype = d.pick(None, *Layout), d.pick(None, None, *DTYPES)
    return d.case(ops.transform(x, layout, dtype, scaled_names({"scale": scale})), scale=scale)


def _fixed_transform(dtype: DType) -> Iterator[Case]:
    yield Case(describe("transform", typical_image(dtype)))


def _bound_transform(problem: Problem, given: Context) -> Errors:
    computed = accumulator(*(spec.dtype for spec in problem.operands.values()))
    return {"y": 0 if given.scale == 1 else 2 * rounding(given.scale * given.x, computed)}


register_checks(ops.ELEMENTWISE, Checks(_draw_elementwise, _bound_elementwise, _fixed_elementwise))
register_checks(ops.TRANSFORM, Checks(_draw_transform, _bound_transform, _fixed_transform))
