"""Checks of the operations that the core builds from others."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy

from dnnbackend.conformance.bounds.model import (
    EXACT,
    Context,
    Errors,
    rounding,
    roundoff,
    sum_error,
)
from dnnbackend.conformance.bounds.sums import linear
from dnnbackend.conformance.case import FINITE, Case, typical_image
from dnnbackend.conformance.families.convolution import convolution_checks, draw_shapes
from dnnbackend.conformance.families.matmul import draw_matrix, draw_sizes
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import composite as ops
from dnnbackend.ops.batch_norm import parameter_dtype
from dnnbackend.ops.composite import QuantizedProblem, SeparableProblem
from dnnbackend.ops.convolution import ConvolutionDescriptor, convolve
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Trait
from dnnbackend.runtime.dtypes import DType, int8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.support.describing import describe

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


_SCALES = {"scales": (0.001, 0.002)}


# Cases


def _draw_bias_add(d: CaseBuilder) -> Case:
    shape = d.image(2, 0, 1, 3)
    return d.case(ops.bias_add(d.tensor(shape), d.parameter(shape[1:2])))


def _draw_separable_convolve(d: CaseBuilder) -> Case:
    x, w, conv = draw_shapes(d, grouped=False)
    middle = x[1] * d.pick(1, 2)
    depthwise = d.tensor((middle, 1, *w[2:]))
    pointwise = d.tensor((w[0], middle, *[1] * (len(x) - 2)))
    return d.case(ops.separable_convolve(d.tensor(x), depthwise, pointwise, conv), FINITE)


def _draw_convolve_quantized(d: CaseBuilder) -> Case:
    x, w, conv = draw_shapes(d)
    stored = d.tensor(w, d.pick(*ops.QUANTIZED))
    scales = d.parameter(w[:1], parameter_dtype(d.dtype))
    return d.case(ops.convolve_quantized(d.tensor(x), stored, scales, conv))


def _draw_matmul_quantized(d: CaseBuilder) -> Case:
    batch, rows, depth, columns = draw_sizes(d)
    x, w = (
        draw_matrix(d, [*batch, rows, depth]),
        draw_matrix(d, [depth, columns], d.pick(*ops.QUANTIZED)),
    )
    scales = d.parameter([columns], parameter_dtype(d.dtype))
    return d.case(ops.matmul_quantized(x, w, scales), FINITE)


def _draw_concatenate(d: CaseBuilder) -> Case:
    shape = d.image(2, 0, 1, 3)
    axis = d.pick(1, *range(len(shape)))
    sizes = [d.pick(1, 3, 8, 0) for _ in range(d.pick(1, 2, 3, 4))]
    parts = [d.tensor((*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]
    return d.case(ops.concatenate(*parts, axis))


def _fixed(operation: str, dtype: DType) -> Iterator[Case]:
    spec = partial(TensorSpec, dtype=dtype)
    x, conv = typical_image(dtype), ConvolutionDescriptor(padding=1)
    scales = TensorSpec((8,), parameter_dtype(dtype))
    arguments: dict[str, tuple[Any, ...]] = {
        "bias_add": (x, spec((8,))),
        "separable_convolve": (x, spec((8, 1, 3, 3)), spec((8, 8, 1, 1)), conv),
        "convolve_quantized": (x, TensorSpec((8, 8, 3, 3), int8), scales, conv),
        "matmul_quantized": (spec((8, 8)), TensorSpec((8, 8), int8), scales),
        "concatenate": ([x, x],),
    }
    yield Case(describe(operation, *arguments[operation]))


# Bounds


def _rounded_once(problem: Problem, given: Context) -> Errors:
    return {"y": 0}


def _copied(problem: Problem, given: Context) -> Errors:
    return {"y": EXACT}


def _separable(problem: SeparableProblem, given: Context) -> Errors:
    first = convolve(problem.x, problem.depthwise, problem.conv)
    step = Context(**vars(given), w=given.depthwise)
    middle = step.oracle(first)["y"]
    error = numpy.maximum(linear(first, step)["y"], 0) + rounding(middle, problem.dtype)
    error += sum_error(middle.shape[1], abs(middle), problem.dtype)
    if Trait.TF32 in given.traits:
        error += 2**-9 * abs(middle)
    if Trait.NARROW_SUMS in given.traits:
        error += (4 + 2 * math.sqrt(middle.shape[1])) * roundoff(problem.dtype) * abs(middle)
    mixing = abs(given.pointwise).reshape(given.pointwise.shape[:2])
    return {"y": numpy.einsum("kc,nc...->nk...", mixing, error)}


def _quantized(problem: QuantizedProblem, given: Context) -> Errors:
    """The real weights are rounded to the type of x."""
    error = linear(problem, Context(**{**vars(given), "exact": False}))["y"]
    return {"y": error + rounding(given.magnitudes(problem)["y"], problem.dtype)}


register_checks(ops.BIAS_ADD, Checks(_draw_bias_add, _rounded_once, partial(_fixed, "bias_add")))
register_checks(
    ops.SEPARABLE_CONVOLVE,
    Checks(
        _draw_separable_convolve,
        _separable,
        partial(_fixed, "separable_convolve"),
        infinities=False,
        has_windows=True,
    ),
)
register_checks(
    ops.CONVOLVE_QUANTIZED,
    convolution_checks(
        _draw_convolve_quantized, _quantized, partial(_fixed, "convolve_quantized"), ranges=_SCALES
    ),
)
register_checks(
    ops.MATMUL_QUANTIZED,
    Checks(
        _draw_matmul_quantized,
        _quantized,
        partial(_fixed, "matmul_quantized"),
        ranges=_SCALES,
        infinities=False,
    ),
)
register_checks(ops.CONCATENATE, Checks(_draw_concatenate, _copied, partial(_fixed, "concatenate")))
