"""Attention. It takes the queries in blocks, so that its memory grows only with the length."""

from collections.abc import Iterator
from types import SimpleNamespace

import numpy

from dnnbackend.ops.attention import (
    ATTENTION,
    ATTENTION_BACKWARD,
    ATTENTION_TRAINING,
    AttentionProblem,
)
from dnnbackend.reference.formulas.reduce import total
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array, bool_

_QUERIES_AT_ONCE = 64


def query_blocks(problem: AttentionProblem) -> Iterator[slice]:
    for start in range(0, problem.q.shape[2], _QUERIES_AT_ONCE):
        yield slice(start, start + _QUERIES_AT_ONCE)


def for_each_query_head(problem: AttentionProblem, values: Array) -> Array:
    return values.repeat(problem.heads_per_key, 1)


def for_each_key_head(problem: AttentionProblem, values: Array) -> Array:
    """Sums over the query heads that share a key head."""
    shape = *problem.k.shape[:2], problem.heads_per_key, *values.shape[2:]
    return numpy.asarray(values.reshape(shape).sum(2))


def masked(
    problem: AttentionProblem, scores: Array, mask: Array | None, rows: slice = slice(None)
) -> Array:
    """The scores of some queries, with the mask added, and -inf for each hidden key."""
    if mask is not None:
        part = numpy.broadcast_to(mask, problem.scores_shape)[:, :, rows]
        is_bool = part.dtype == bool_
        scores = numpy.where(part, scores, -numpy.inf) if is_bool else scores + part
    if problem.causal:
        queries, keys = map(numpy.arange, problem.scores_shape[2:])
        scores = numpy.where(keys <= queries[rows, None], scores, -numpy.inf)
    return scores


def softmax(scores: Array) -> tuple[Array, Array]:
    """Each query's weights, which are zero if it has no key, and the logarithm of their divisor."""
    largest = scores.max(3, keepdims=True, initial=-numpy.inf)
    has_no_key = largest == -numpy.inf
    powers = numpy.exp(scores - numpy.where(has_no_key, 0, largest))
    divisor = numpy.where(has_no_key, 1, total(powers, 3))
    return powers / divisor, (largest + numpy.log(divisor))[..., 0]


def weights(
    problem: AttentionProblem, q: Array, k: Array, mask: Array | None, rows: slice
) -> tuple[Array, Array]:
    return softmax(masked(problem, problem.scale * (q[:, :, rows] @ k.mT), mask, rows))


@register_formula(ATTENTION)
@register_formula(ATTENTION_TRAINING)
def forward(problem: AttentionProblem, given: SimpleNamespace) -> dict[str, Array]:
    q, k, v = given.q, for_each_query_head(problem, given.k), for_each_query_head(problem, given.v)
    y, log_sum = numpy.empty(problem.y.shape, q.dtype), numpy.empty(q.shape[:3], q.dtype)
    for rows in query_blocks(problem):
        p, log_sum[:, :, rows] = weights(problem, q, k, given.mask, rows)
        y[:, :, rows] = p @ v
    return {"y": y} if problem.log_sum is None else {"y": y, "log_sum": log_sum}


@register_formula(ATTENTION_BACKWARD)
def backward(problem: AttentionProblem, given: SimpleNamespace) -> dict[str, Array]:
    q, k, v = given.q, for_each_query_head(problem, given.k), for_each_query_head(problem, given.v)
    dq, dk, dv = (numpy.zeros(each.shape, q.dtype) for each in (q, k, v))
    shape = problem.dmask.shape if problem.dmask else ()
    dmask = numpy.zeros((*[1] * (4 - len(shape)), *shape), q.dtype)
    repeated = tuple(axis for axis, size in enumerate(dmask.shape) if size == 1)
    for rows in query_blocks(problem):
        p, dy = weights(problem, q, k, given.mask, rows)[0], given.dy[:, :, rows]
        dp = dy @ v.mT
        dscores = p * (dp - total(p * dp, 3))
        dq[:, :, rows] = problem.scale * (dscores @ k)
        dk += problem.scale * (dscores.mT @ q[:, :, rows])
        dv += p.mT @ dy
        if problem.dmask:
            dmask[:, :, slice(None) if 2 in repeated else rows] += total(dscores, repeated)
    results = {"dq": dq, "dk": for_each_key_head(problem, dk), "dv": for_each_key_head(problem, dv)}
    return {**results, "dmask": dmask.reshape(shape)} if problem.dmask else results
