"""The error of attention, as a fused kernel may compute it.

Scores and the softmax are in the accumulator's type. Weights and the scores' gradients may be
rounded to the operands' type before they are multiplied. The backward pass may work from the
rounded `y` and reserve.
"""

import math

import ml_dtypes
import numpy

from dnnbackend.conformance.bounds.model import (
    UNDECIDED,
    Context,
    Errors,
    rounding,
    roundoff,
    sum_error,
)
from dnnbackend.ops.attention import AttentionProblem
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.formulas.attention import (
    for_each_key_head,
    for_each_query_head,
    masked,
    softmax,
)
from dnnbackend.reference.formulas.tensor import summed_to
from dnnbackend.runtime.dtypes import Array, accumulator


class _Weights:
    """The softmax of all the scores, `p`, and its `error`."""

    def __init__(self, problem: AttentionProblem, given: Context) -> None:
        self.dtype, real = problem.dtype, accumulator(problem.dtype)
        self.tf32 = 2**-9 * (Trait.TF32 in given.traits)
        self.flushed = float(ml_dtypes.finfo(real).smallest_normal)
        self.k, self.v = (for_each_query_head(problem, each) for each in (given.k, given.v))
        products = problem.scale * (given.q @ self.k.mT)
        self.seen = masked(problem, numpy.zeros_like(products), given.mask) > -numpy.inf
        self.spoilt = numpy.isnan(products)
        scores = masked(problem, products, given.mask)
        self.p, log_sum = softmax(scores)
        log_sum = log_sum[..., None]

        # An exponential is as inexact, relatively, as its argument is absolutely.
        slack = abs(problem.scale) * self.product_error(given.q, self.k.mT)
        slack += 4 * roundoff(real) * abs(scores) + 4 * roundoff(real) * abs(log_sum)
        slack += sum_error(scores.shape[3] + 4, 1, real)
        log_p = numpy.where(self.seen, scores - log_sum, -numpy.inf)
        slack = numpy.where(self.seen, slack, 0)
        self.log_sum_error = numpy.logaddexp.reduce(log_p + slack, 3).clip(0)
        slack += self.log_sum_error[..., None]
        # In base 2, as fused kernels work, the lowest number is -inf, and so hides every key.
        in_base_2 = log_sum[..., 0] * math.log2(math.e)
        self.may_have_no_key = numpy.isfinite(log_sum[..., 0]) & (
            in_base_2 < ml_dtypes.finfo(real).min
        )
        # Scores that a huge mask has swamped have no digits left, but weights must stay small.
        error = (numpy.exp(log_p + slack) * -numpy.expm1(-slack)).clip(max=2)
        self.error = numpy.where(self.seen, error + self.flushed, 0)

    def rounded(self, values: Array, error: Array) -> Array:
        """The error of a value for each score, once it is in the operands' type."""
        return numpy.where(self.seen, error + rounding(abs(values) + error, self.dtype), 0)

    def product_error(self, a: Array, b: Array, a_error: Array | float = 0) -> Array:
        """The error of `a @ b`."""
        relative = sum_error(a.shape[-1] + 2, 1, self.dtype) + self.tf32
        return numpy.asarray((a_error + relative * (abs(a) + a_error)) @ abs(b) + self.flushed)


def _unless_hidden(error: Array, reached: Array, seen: Array) -> Array:
    """A NaN that reaches a result only through hidden keys may spoil it, or not."""
    return numpy.where(reached & ~seen, UNDECIDED, error)


def forward_bound(problem: AttentionProblem, given: Context) -> Errors:
    w = _Weights(problem, given)
    reached, seen = w.spoilt.any(3), (w.spoilt & w.seen).any(3)
    y = w.product_error(w.p, w.v, w.rounded(w.p, w.error))
    log_sum = numpy.where(w.may_have_no_key, UNDECIDED, w.log_sum_error)
    in_v = numpy.isnan(w.v)
    y_reached = reached[..., None] | in_v.any(2, keepdims=True)
    return {
        "y": _unless_hidden(y, y_reached, seen[..., None] | (w.seen @ in_v)),
        "log_sum": _unless_hidden(log_sum, reached, seen),
    }


def backward_bound(problem: AttentionProblem, given: Context) -> Errors:
    w, dy, dtype, scale = _Weights(problem, given), given.dy, problem.dtype, abs(problem.scale)
    p, p_error = w.p, w.rounded(w.p, w.error)
    dp, dp_error = dy @ w.v.mT, w.product_error(dy, w.v.mT)

    # Each query's mean of `dp` may come from the weights, or as `dy . y`.
    mean = (p * dp).sum(3, keepdims=True)
    mean_error = (w.error * abs(dp) + (p + w.error) * dp_error).sum(3, keepdims=True)
    mean_error += (abs(dy) * rounding(given.y, dtype)).sum(3, keepdims=True)
    ds = p * (dp - mean)
    ds_error = w.rounded(ds, p_error * abs(dp - mean) + (p + p_error) * (dp_error + mean_error))
    # The scale may come before the rounding, so that a small one makes float16 underflow.
    scaled, scaled_error = scale * ds, scale * ds_error + w.seen * rounding(0, dtype)
    spoilt = w.spoilt & w.seen

    def over_queries(a: Array, a_error: Array, b: Array) -> Array:
        """Each query head's share of `a.T @ b` may be rounded before the shares are summed."""
        error = w.product_error(a.mT, b, a_error.mT)
        if problem.heads_per_key > 1:
            share = abs(a.mT @ b) + error
            error += rounding(share, dtype) + sum_error(problem.heads_per_key, share, dtype)
            error[share > float(ml_dtypes.finfo(dtype).max)] = numpy.inf
        reached, seen = w.spoilt.any(2)[..., None], spoilt.any(2)[..., None]
        error, reached, seen = (for_each_key_head(problem, each) for each in (error, reached, seen))
        return _unless_hidden(error, reached > 0, seen > 0)

    dq = w.product_error(scaled, w.k, scaled_error)
    errors = {
        "dq": _unless_hidden(dq, w.spoilt.any(3)[..., None], spoilt.any(3)[..., None]),
        "dk": over_queries(scaled, scaled_error, given.q),
        "dv": over_queries(p, p_error, dy),
    }
    if problem.dmask:
        each = ds_error + sum_error(ds.size // problem.dmask.size, abs(ds), dtype)
        error, reached, seen = (summed_to(t, problem.dmask.shape) for t in (each, w.spoilt, spoilt))
        errors["dmask"] = _unless_hidden(error, reached > 0, seen > 0)
    return errors
