"""The bound of a sum of products. On small integers it must be exact."""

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
from dnnbackend.conformance.case import exact_limit, terms
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Trait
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
