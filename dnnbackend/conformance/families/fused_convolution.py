"""Checks of fused convolution."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs
import numpy

from dnnbackend.conformance.bounds.model import Context, Errors, rounding
from dnnbackend.conformance.bounds.sums import linear
from dnnbackend.conformance.case import Case, typical_image
from dnnbackend.conformance.families.activation import through
from dnnbackend.conformance.families.batch_norm import VARIANCES, normalised
from dnnbackend.conformance.families.convolution import convolution_checks, draw_shapes
from dnnbackend.conformance.registry import register_checks
from dnnbackend.ops import fused_convolution as ops
from dnnbackend.ops.convolution import ConvolutionDescriptor, ConvolutionProblem, convolve
from dnnbackend.ops.features import Feature
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.problem import scaled_names
from dnnbackend.reference.formulas.batch_norm import over_batch
from dnnbackend.runtime.dtypes import DType, float32, int8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.support.describing import describe

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


def _draw(d: CaseBuilder) -> Case:
    x, w, conv = draw_shapes(d)
    y, integer = conv.output_shape(x, w), d.dtype == int8
    biased = Feature.BIAS not in d.scope.without and not d.sometimes(3)
    bias = d.parameter(y[1:2], float32 if integer else d.dtype) if biased else None
    epsilon = d.epsilon() if d.has(Feature.BATCH_NORM, 3) else None
    scale, offset, mean, variance = d.norm_parameters(y) if epsilon else [None] * 4
    side = d.tensor(y) if d.has(Feature.SIDE_INPUT) else None
    values = {"conv_scale": 0.002 if integer else 1.0, "side_scale": 1.0}
    if d.flag():
        values = {"conv_scale": d.scale(), "side_scale": d.scale() if side else 1.0}
    operands = d.tensor(x), d.tensor(w), bias, scale, offset, mean, variance, side
    settings = conv, epsilon, d.activation(), scaled_names(values)
    problem = ops.fused_convolve(*operands, *settings)
    return attrs.evolve(d.case(problem), values=values)


def _fixed(dtype: DType) -> Iterator[Case]:
    x, w, conv = typical_image(dtype), TensorSpec((8, 8, 3, 3), dtype), ConvolutionDescriptor(1)
    bias = TensorSpec((8,), float32 if dtype == int8 else dtype)
    yield Case(describe("fused_convolve", x, w, conv, bias=bias, activation="relu"))
    x, w, conv = x.like((2, 16, 6, 5)), w.like((16, 8, 3, 3)), ConvolutionDescriptor(1, groups=2)
    yield Case(describe("fused_convolve", x, w, conv, activation="relu6"))


def _bound(problem: FusedConvolutionProblem, given: Context) -> Errors:
    """Each intermediate may be rounded to the output's type."""
    plain: ConvolutionProblem = convolve(problem.x, problem.w, problem.conv)
    dtype, y = problem.dtype, given.oracle(plain)["y"]
    error = numpy.maximum(linear(plain, given)["y"], 0) + rounding(y, dtype)
    y, error = given.conv_scale * y, abs(given.conv_scale) * error
    error += rounding(y, dtype)
    if given.bias is not None:
        y = y + over_batch(given.bias, y)
        error += rounding(y, dtype)
    if problem.epsilon is not None:
        y, error = normalised(y, error, given, problem.epsilon, dtype)
        error += rounding(y, dtype)
    if given.side_input is not None:
        side = given.side_scale * given.side_input
        y = y + side
        error += rounding(side, dtype) + rounding(y, dtype)
    return {"y": through(problem.activation, y, error, dtype)}


register_checks(ops.FUSED_CONVOLVE, convolution_checks(_draw, _bound, _fixed, ranges=VARIANCES))
