"""Attention's forward pass: a product, a softmax and a product, for each block of the scores."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy

from dnnbackend import Call, Runner, UnsupportedError
from dnnbackend.extend import Slot, place_of
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.descriptors import Eltwise
from dnnbackend.onednn.enums import Algorithm, Arg
from dnnbackend.onednn.products import Epilogue, has_products, multiply
from dnnbackend.onednn.redo import Launch
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule
from dnnbackend.onednn.softmax import normalize_rows
from dnnbackend.ops.attention import AttentionProblem

_QUERIES_AT_ONCE = 256
_SCORES_PER_THREAD = 1 << 17  # so that a block stays in the core's own cache
_MOST_BLOCKS = 256  # each takes time to plan, so beyond this they get more heads and samples
_CAUSAL_PARTS = 8  # keys are skipped in so many parts, since each length is compiled separately


def _parts(size: int, most: int) -> list[slice]:
    step = math.ceil(size / math.ceil(size / max(most, 1)))
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _part_of(slot: Slot, *parts: slice) -> Slot:
    """Of a slot that broadcasts to the scores."""
    slot = slot[(None,) * (4 - slot.ndim)]
    sizes = zip(slot.shape, slot.strides, parts, strict=False)
    return slot[tuple(part if size > 1 and step else slice(1) for size, step, part in sizes)]


def _write_bias(first_query: int | None, _: Call, bias: Any, mask: Any = None) -> None:
    """The mask as float32 terms. With `first_query`, later keys are hidden too."""
    if mask is None:
        bias[...] = 0
    elif mask.dtype == bool:
        numpy.subtract(1, numpy.reciprocal(mask, dtype=bias.dtype), out=bias)
    else:
        bias[...] = mask
    if first_query is not None:
        late = bias[..., first_query:]
        numpy.copyto(late, -math.inf, where=~numpy.tri(*late.shape[2:], dtype=numpy.bool_))


def _add(_: Call, scores: Any, bias: Any) -> None:
    scores += bias


def _zero_without_keys(_: Call, y: Any, bias: Any) -> None:
    """The softmax gave NaN to a query that has no key."""
    if numpy.isnan(y[..., 0].max()):
        numpy.copyto(y, 0, where=bias.max(3, keepdims=True) == -math.inf)


def _largest(_: Call, scores: Any, log_sum: Any) -> None:
    scores.max(3, out=log_sum)


def _add_log_of_divisor(_: Call, weights: Any, log_sum: Any) -> None:
    """The largest weight is 1 over the divisor."""
    numpy.subtract(log_sum, numpy.log(weights.max(3)), out=log_sum, where=log_sum != -math.inf)


class _Forward:
    def __init__(self, schedule: Schedule, problem: AttentionProblem) -> None:
        self.schedule, self.problem = schedule, problem
        batch, _, length, keys = problem.scores_shape
        if not keys:
            raise UnsupportedError("oneDNN has no product without terms")
        sharing, key_heads = problem.heads_per_key, problem.k.shape[1]
        self.queries = _parts(length, _QUERIES_AT_ONCE // (2 if problem.causal else 1))
        # 16-bit kernels take terms in pairs, and an odd one out can catch the next query's NaN.
        terms = problem.q.shape[3], *(self._keys_seen_by(each).stop for each in self.queries)
        is_narrow = has_products(schedule.library, problem) and not any(n % 2 for n in terms)
        self.factors = problem.dtype if is_narrow else "float32"
        room = math.prod(problem.scores_shape) // max(_MOST_BLOCKS, len(self.queries))
        room = max(room, _SCORES_PER_THREAD * schedule.threads)
        matrices = room // (sharing * self.queries[0].stop * keys)
        self.key_heads = _parts(key_heads, matrices)
        for samples in _parts(batch, matrices // key_heads):
            with schedule.scope():
                self._samples(samples)

    def _samples(self, samples: slice) -> None:
        schedule, sharing = self.schedule, self.problem.heads_per_key
        k, v = (self._packed(schedule[name][samples]) for name in "kv")
        for queries in self.queries:
            with schedule.scope():
                keys = self._keys_seen_by(queries)
                bias = self._bias(samples, queries, keys)
                for part in self.key_heads:
                    heads = slice(part.start * sharing, part.stop * sharing)
                    with schedule.scope():
                        terms = bias and _part_of(bias, slice(None), heads)
                        at = samples, heads, queries
                        self._block(at, k[:, part, keys], v[:, part, keys], terms)
                if bias and self.problem.mask:
                    schedule.in_numpy(_zero_without_keys, schedule["y"][samples, :, queries], bias)

    def _keys_seen_by(self, queries: slice) -> slice:
        step = math.ceil(len(self.queries) / _CAUSAL_PARTS) * self.queries[0].stop
        keys, end = self.problem.k.shape[2], math.ceil(queries.stop / step) * step
        return slice(min(end, keys) if self.problem.causal else keys)

    def _bias(self, samples: slice, queries: slice, keys: slice) -> Slot | None:
        """What the mask and causality add to these scores. Heads may share it."""
        schedule, causal, given = self.schedule, self.problem.causal, self.schedule.get("mask")
        if not (given or causal):
            return None
        masks = [_part_of(given, samples, slice(None), queries, keys)] if given else []
        *outer, rows, _ = masks[0].shape if masks else (1, 1, 1, 1)
        rows = queries.stop - queries.start if causal else rows
        bias = schedule.floats(*outer, rows, keys.stop)
        write = functools.partial(_write_bias, queries.start if causal else None)
        schedule.in_numpy(write, bias, *masks)
        return bias

    def _block(self, at: tuple[slice, ...], k: Slot, v: Slot, bias: Slot | None) -> None:
        schedule, y = self.schedule, self.schedule["y"][at]

        def stacked(slot: Slot) -> Slot:
            """One matrix for the query heads that share a key head."""
            return slot.reshape((*k.shape[:2], -1, slot.shape[3]))

        q = self._packed(schedule["q"][at])
        scores = schedule.floats(*q.shape[:3], k.shape[2])
        scaling = Epilogue([Eltwise(Algorithm.ELTWISE_LINEAR, self.problem.scale)], None)
        multiply(schedule, stacked(q), k.permute((0, 1, 3, 2)), stacked(scores), scaling)
        if bias:
            self._add(scores, bias)
        log_sum = schedule["log_sum"][at] if self.problem.log_sum else None
        if log_sum:
            schedule.in_numpy(_largest, scores, log_sum)
        normalize_rows(schedule, scores, scores)
        if log_sum:
            schedule.in_numpy(_add_log_of_divisor, scores, log_sum)
        result = schedule.room(y, dtype=self.factors)
        multiply(schedule, stacked(self._packed(scores)), v, stacked(result))
        schedule.deliver(result, y)

    def _add(self, scores: Slot, bias: Slot) -> None:
        try:
            addition = self.schedule.describe("binary", Algorithm.BINARY_ADD, scores, bias, scores)
        except UnsupportedError:  # it has kernels for only some ways of broadcasting
            return self.schedule.in_numpy(_add, scores, bias)
        self.schedule.run(addition, {Arg.SRC: scores, Arg.SRC_1: bias}, {Arg.DST: scores})

    def _packed(self, slot: Slot) -> Slot:
        return self.schedule.staged(slot, dtype=self.factors)


def _forward(schedule: Schedule, problem: AttentionProblem, exact: Launch) -> None:
    def redo_if_nan(call: Call, first_features: Any) -> None:
        """A query whose scores are all -inf has no key either, whatever the mask says."""
        if numpy.isnan(first_features.max()):
            exact(call)

    _Forward(schedule, problem)
    schedule.in_numpy(redo_if_nan, schedule["y"][..., 0])


def runners(library: OneDnn, problem: AttentionProblem, exact: Launch) -> Iterator[Runner]:
    if problem.kind != "backward":
        handles = ANY_STRIDES | {"mask", "bool", "causal", "shared_heads"}
        write = functools.partial(_forward, exact=exact)
        yield from offer(library, "onednn", problem, write, handles)
    elif has_products(library, problem):
        yield place_of("recomputed_log_sum" if problem.lacks_log_sum else "query_blocks")
