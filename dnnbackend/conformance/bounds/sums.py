"""Bounds for operations that are sums of products: exact on small integers, else by magnitude."""

import math

import numpy

from dnnbackend.conformance.bounds.model import (
    EXACT,
    Context,
    Errors,
    rounding,
    roundoff,
    sum_error,
)
from dnnbackend.conformance.bounds.normalisation import normalised
from dnnbackend.conformance.bounds.pointwise import through
from dnnbackend.conformance.case import exact_limit, terms
from dnnbackend.ops.composite import QuantizedProblem, SeparableProblem
from dnnbackend.ops.convolution import ConvolutionProblem, convolve
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.formulas.batch_norm import (
    over_batch,
)
from dnnbackend.runtime.dtypes import FLOATS, HALVES, accumulator


def linear(problem: Problem, given: Context) -> Errors:
    [(name, magnitude)] = given.magnitudes(problem).items()
    dtype = problem.outputs[0].dtype
    error = sum_error(terms(problem), magnitude, dtype)
    if dtype not in FLOATS:
        return {name: 0}
    if Trait.TF32 in given.traits:
        error += 2**-9 * magnitude
    if Trait.NARROW_SUMS in given.traits and dtype in HALVES:
        # Each addition rounds a partial sum. Zero-mean terms keep those far below `magnitude`, and
        # any drift towards the result adds errors that average out.
        drift = 2 * math.sqrt(terms(problem)) * abs(given.oracle(problem)[name])
        error += roundoff(dtype) * (4 * magnitude + drift)
    if given.traits & {Trait.WINOGRAD, Trait.FFT}:
        # Their transforms mix neighbouring elements. Winograd's may be kept in the operands' type.
        unit = roundoff(dtype if Trait.WINOGRAD in given.traits else accumulator(dtype))
        return {name: error + 16 * unit * numpy.nanmax(magnitude, initial=0)}
    if problem.updated:  # the new part may be rounded before it is added
        part = given.oracle(problem, **{name: numpy.zeros_like(magnitude)})[name]
        error += rounding(part, dtype)
    if given.exact:
        error = numpy.where(magnitude <= exact_limit(dtype), EXACT, error)
    return {name: error}


def fused(problem: FusedConvolutionProblem, given: Context) -> Errors:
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


def separable(problem: SeparableProblem, given: Context) -> Errors:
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


def quantized(problem: QuantizedProblem, given: Context) -> Errors:
    """The real weights are rounded to the type of x."""
    error = linear(problem, Context(**{**vars(given), "exact": False}))["y"]
    return {"y": error + rounding(given.magnitudes(problem)["y"], problem.dtype)}


def pool(problem: PoolingProblem, given: Context) -> Errors:
    count = math.prod(problem.pooling.window) + 1
    if problem.kind == "backward":
        magnitude = given.oracle(problem, dy=abs(given.dy))["dx"]
        return {"dx": sum_error(count, magnitude, problem.dtype)}
    if problem.pooling.mode == "max":
        return {"y": EXACT, "indices": EXACT}
    return {"y": sum_error(count, given.magnitudes(problem)["y"], problem.dtype)}
