"""Checks of elementwise arithmetic and of copies."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs
import numpy

from dnnbackend.conformance.bounds.model import Context, Errors, rounding, roundoff, sum_error
from dnnbackend.conformance.case import Case, Data, typical_image
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import tensor as ops
from dnnbackend.ops.elementwise_backward import (
    ELEMENTWISE_BACKWARD,
    ElementwiseBackwardProblem,
    elementwise_backward,
)
from dnnbackend.ops.features import Feature
from dnnbackend.ops.problem import Problem, scaled_names
from dnnbackend.reference.formulas.tensor import pair_gradients, scaled_pair, summed_to
from dnnbackend.runtime.dtypes import DTYPES, DType, accumulator
from dnnbackend.runtime.spec import Layout, TensorSpec
from dnnbackend.support.describing import describe

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


_NUMBERS = 2.0, 0.0, -0.3, 1e-3, 70_000.0, -math.inf, math.inf


def _draw_pair(d: CaseBuilder) -> tuple[Any, Any, tuple[Any, ...], dict[str, float]]:
    """The operands, the settings and the launch values of an elementwise operation."""
    shape = other = d.any_shape()
    if d.has(Feature.BROADCAST):
        other = tuple(d.pick(size, 1) for size in shape[d.pick(0, 0, 1) :])
        shape = tuple(d.pick(size, size, 1) for size in shape)
    second = d.pick(*_NUMBERS) if d.has(ops.NUMBER, 4) else d.tensor(other)
    operation = d.pick(*(each for each in ops.ElementwiseOperation if each not in d.scope.without))
    a, b = d.shuffled(d.tensor(shape), second)
    (a, b), settings, values = ops.pack_pair(operation, a, b, d.scale(), d.scale())
    return a, b, settings, values


def _draw_elementwise(d: CaseBuilder) -> Case:
    a, b, settings, values = _draw_pair(d)
    return attrs.evolve(d.case(ops.elementwise(a, b, *settings)), values=values)


def _draw_elementwise_backward(d: CaseBuilder) -> Case:
    a, b, settings, values = _draw_pair(d)
    dy = d.tensor(ops.elementwise(a, b, *settings).y.shape)
    return attrs.evolve(d.case(elementwise_backward(a, b, dy, *settings)), values=values)


def _stated(data: Data, operation: str, *arguments: Any) -> Case:
    problem = describe(operation, *arguments)
    return Case(attrs.evolve(problem), problem.stated_values, data)  # the copy has no such values


def _fixed_elementwise(dtype: DType) -> Iterator[Case]:
    x = typical_image(dtype)
    yield _stated(Data.NORMAL, "elementwise", "add", x, x)
    yield _stated(Data.NORMAL, "elementwise", "subtract", 0.3, x)  # it cancels, so rounding shows
    yield _stated(Data.INTEGERS, "elementwise", "divide", x, x)  # with zeros


def _fixed_elementwise_backward(dtype: DType) -> Iterator[Case]:
    x, channels = typical_image(dtype), TensorSpec((8, 1, 1), dtype)
    yield _stated(Data.NORMAL, "elementwise_backward", "multiply", x, channels, x)
    yield _stated(Data.NORMAL, "elementwise_backward", "divide", x, x, x)
    yield _stated(Data.INTEGERS, "elementwise_backward", "max", x, x, x)  # with ties
    yield _stated(Data.NON_FINITE, "elementwise_backward", "min", x, math.inf, x)


def _bound_elementwise(problem: ops.ElementwiseProblem, given: Context) -> Errors:
    a, b = map(abs, scaled_pair(given))
    is_sum = problem.operation in ("add", "subtract")
    magnitude = a + b if is_sum else abs(given.oracle(problem)["y"])
    units = 8 if problem.operation == "divide" else 4  # it may be a product with a reciprocal
    return {"y": units * roundoff(accumulator(problem.dtype)) * magnitude}


def _bound_elementwise_backward(problem: ElementwiseBackwardProblem, given: Context) -> Errors:
    (a, b), unit = scaled_pair(given), roundoff(accumulator(problem.dtype))
    da, db = pair_gradients(problem.operation, a, b, given.dy)
    # Where rounding the scaled operands decides which is larger, either may get the gradient.
    is_close = problem.operation in ("min", "max") and (a != b) & (abs(a - b) < 4 * unit * abs(a))
    errors = {}
    for name, scale, terms in ("da", given.a_scale, da), ("db", given.b_scale, db):
        if spec := problem.operands.get(name):
            magnitude = summed_to(abs(scale * terms), spec.shape)
            doubt = summed_to(numpy.where(is_close, abs(scale * given.dy), 0), spec.shape)
            errors[name] = 16 * unit * magnitude + doubt
            errors[name] += sum_error(problem.dy.size // spec.size - 1, magnitude, problem.dtype)
    return errors


def _draw_transform(d: CaseBuilder) -> Case:
    x, scale = d.tensor(d.any_shape()), 100.0 if d.has(Feature.SCALED, 5) else d.scale()
    layout, dtype = d.pick(None, *Layout), d.pick(None, None, *DTYPES)
    return d.case(ops.transform(x, layout, dtype, scaled_names({"scale": scale})), scale=scale)


def _fixed_transform(dtype: DType) -> Iterator[Case]:
    yield Case(describe("transform", typical_image(dtype)))
    yield Case(describe("transform", typical_image(dtype), dtype="bool"))


def _bound_transform(problem: Problem, given: Context) -> Errors:
    computed = accumulator(*(spec.dtype for spec in problem.operands.values()))
    return {"y": 0 if given.scale == 1 else 2 * rounding(given.scale * given.x, computed)}


register_checks(ops.ELEMENTWISE, Checks(_draw_elementwise, _bound_elementwise, _fixed_elementwise))
register_checks(
    ELEMENTWISE_BACKWARD,
    Checks(_draw_elementwise_backward, _bound_elementwise_backward, _fixed_elementwise_backward),
)
register_checks(ops.TRANSFORM, Checks(_draw_transform, _bound_transform, _fixed_transform))
