"""The errors that the linear and the transposed layer share: each is `activation(total)`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from dnnbackend.conformance.bounds.model import Context, Errors, rounding
from dnnbackend.conformance.families.activation import slope_error, through
from dnnbackend.ops.linear import LinearProblem
from dnnbackend.ops.transposed_convolution import TransposedConvolutionProblem
from dnnbackend.reference.formulas.activation import slope
from dnnbackend.runtime.dtypes import Array, DType

_Layer = LinearProblem | TransposedConvolutionProblem
# Gives a layer's total, and the error that it has before it is rounded.
_FindTotal = Callable[[Any, Context], tuple[Array, Any]]


class TotalGradient(NamedTuple):
    value: Array
    error: Array
    rounded_error: Array  # once it is in the operands' type, for the products
    is_wild: Array  # where it may be out of the type's range, and so may any sum that has it


def _rounded(total: Array, error: Any, dtype: DType) -> tuple[Array, Any]:
    return total, numpy.maximum(error + rounding(total, dtype), 0)


def forward_bound(find_total: _FindTotal, problem: _Layer, given: Context) -> Errors:
    (total, error), dtype = find_total(problem, given), problem.dtype
    if not problem.activation:
        return {"y": error}
    return {"y": through(problem.activation, *_rounded(total, error, dtype), dtype), "total": error}


def total_gradient(find_total: _FindTotal, problem: _Layer, given: Context) -> TotalGradient:
    dtype, activation, dtotal = problem.dtype, problem.activation, given.dy
    error = rounded = numpy.zeros_like(dtotal)
    if activation:
        total, of_total = given.total, 0
        if not problem.total:
            total, of_total = _rounded(*find_total(problem, given), dtype)
        dtotal = dtotal * slope(activation, total)
        error = abs(given.dy) * slope_error(activation, total, of_total, dtype)
        # At a kink, the error is the whole term.
        rounded = error + rounding(abs(dtotal) + 2 * error, dtype)
    is_wild = ~numpy.isfinite((abs(dtotal) + rounded).astype(dtype).astype(float))
    return TotalGradient(dtotal, error, rounded, is_wild)
