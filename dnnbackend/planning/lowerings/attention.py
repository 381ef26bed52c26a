"""Attention as matrix products and elementwise steps, over one block of queries at a time.

Scores and sums are float32 for 16-bit data. The factors of each product keep the operands' type.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from dnnbackend.ops.attention import ATTENTION_BACKWARD, AttentionProblem, attention_training
from dnnbackend.ops.features import WITH_ANY_TYPE
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.softmax import log_of_divisor
from dnnbackend.planning.lowerings.terms import Term, reduce_into
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import DType, accumulator, bool_
from dnnbackend.runtime.spec import Shape, TensorSpec

_QUERIES_AT_ONCE = 128
_CAUSAL_PARTS = 4  # keys are skipped in so many parts, since each length is planned separately


def recomputed_log_sum(problem: AttentionProblem, recipe: Recipe) -> bool:
    """A backward pass without the forward's reserve runs the forward again."""
    if not problem.lacks_log_sum:
        return False
    inputs = problem.q, problem.k, problem.v, problem.mask
    forward = attention_training(*inputs, problem.causal, problem.scale)
    results = {name: recipe.temporary(forward.operands[name]) for name in forward.output_names}
    recipe.run(forward, {**{name: recipe[name] for name in forward.input_names}, **results})
    recipe.rerun({"log_sum": results["log_sum"]})
    return True


def query_blocks(problem: AttentionProblem, recipe: Recipe) -> bool:
    if problem.lacks_log_sum:
        return False
    builder = _Builder(problem, recipe)
    (builder.backward if problem.kind == "backward" else builder.forward)()
    return True


class _Block(NamedTuple):
    """Some queries, and the keys that they may see."""

    queries: slice
    keys: slice

    def of_scores(self, slot: Slot) -> Slot:
        """Its part of a slot that broadcasts to the scores."""
        slot = slot[(None,) * (4 - slot.ndim)]
        queries, keys = (
            part if n > 1 else slice(1) for n, part in zip(slot.shape[2:], self, strict=True)
        )
        return slot[:, :, queries, keys]


def _transposed(matrices: Slot) -> Slot:
    return matrices.permute((0, 1, 3, 2))


class _Builder:
    def __init__(self, problem: AttentionProblem, recipe: Recipe) -> None:
        self.problem, self.recipe, self.real = problem, recipe, accumulator(problem.dtype)
        _, _, self.length, self.keys = problem.scores_shape
        self.rows = min(self.length, _QUERIES_AT_ONCE * max(self.length // self.keys, 1))
        # Short sequences get a whole block's room too, so that scratch is linear at every length.
        self.room = max(self.rows * self.keys, _QUERIES_AT_ONCE * min(self.length, self.keys))
        self.future = self._future() if problem.causal and self.keys > 1 else None
        self._buffers: dict[tuple[str, DType], Slot] = {}

    def forward(self) -> None:
        recipe, column = self.recipe, TensorSpec((*self.problem.q.shape[:3], 1), self.real)
        largest, divisors = recipe.temporary(column), recipe.temporary(column)
        for block in self._blocks():
            p = self._scores(block, self._rows("q", block))
            self._subtract(p, reduce_into(recipe, "max", p, largest[:, :, block.queries]))
            recipe.activate(p, p, "exp")
            divisor = reduce_into(recipe, "sum", p, divisors[:, :, block.queries])
            recipe.elementwise("max", divisor, 1.0, divisor)  # it is less only with no key
            y = self._by_query("y", self._factor(p), recipe["v"][:, :, block.keys])
            recipe.elementwise("divide", y, divisor, y)
            recipe.copy(y, recipe["y"][:, :, block.queries])
        if self.problem.log_sum:
            log = log_of_divisor(Term(recipe, divisors)).slot
            recipe.elementwise("add", largest, log, recipe["log_sum"][..., None])

    def backward(self) -> None:
        recipe, scale = self.recipe, self.problem.scale
        summed = [name for name in self.problem.output_names if name != "dq"]
        totals = {name: recipe.fill(self._total(recipe[name])) for name in summed}
        for block in self._blocks():
            q, dy = self._rows("q", block), self._rows("dy", block)
            p = self._weights(block, q)
            self._add_by_key(totals["dv"][:, :, block.keys], self._factor(p), dy)
            ds = self._like_scores("ds", p.shape, self.real)
            self._product(dy, _transposed(recipe["v"][:, :, block.keys]), ds)
            recipe.elementwise("subtract", ds, self._mean(block), ds)
            recipe.elementwise("multiply", ds, p, ds)
            if self.problem.dmask:
                part = block.of_scores(totals["dmask"])
                sums = self._like_scores("mask", part.shape, self.real)
                recipe.elementwise("add", part, reduce_into(recipe, "sum", ds, sums), part)
            ds = self._factor(ds)
            self._add_by_key(totals["dk"][:, :, block.keys], ds, q)
            dq = self._by_query("dq", ds, recipe["k"][:, :, block.keys])
            recipe.copy(dq, recipe["dq"][:, :, block.queries], scale)
        for name, total in totals.items():
            if total != recipe[name] or name == "dk":
                recipe.copy(total, recipe[name], scale if name == "dk" else 1.0)

    def _blocks(self) -> Iterator[_Block]:
        part = math.ceil(min(self.length, self.keys) / self.rows / _CAUSAL_PARTS) * self.rows
        for start in range(0, self.length, self.rows):
            end_of_part = min((start // part + 1) * part, self.length)
            seen = end_of_part if self.problem.causal else self.keys
            yield _Block(slice(start, start + self.rows), slice(seen))

    def _future(self) -> Slot:
        """-inf above the diagonal and 0 elsewhere, as a view whose rows slide along one vector."""
        vector = self.recipe.temporary(TensorSpec((self.length + self.keys - 1,), self.real))
        self.recipe.fill(vector[: self.length])
        self.recipe.fill(vector[self.length :], -math.inf)
        sizes = self.length, self.keys
        return vector.strided(sizes, (-1, 1), self.length - 1).reshape(sizes)

    def _scores(self, block: _Block, q: Slot) -> Slot:
        recipe, k = self.recipe, self.recipe["k"][:, :, block.keys]
        scores = self._like_scores("scores", (*q.shape[:3], k.shape[2]), self.real)
        self._product(q, _transposed(k), scores)
        biases = [block.of_scores(self.future)] if self.future else []
        if self.problem.mask:
            bias = mask = block.of_scores(recipe["mask"])
            if mask.dtype != self.real:
                bias = recipe.copy(mask, self._like_scores("mask", mask.shape, self.real))
            if mask.dtype == bool_:  # 1 - 1 / mask is 0 or -inf, and needs no new activation
                recipe.elementwise("add", recipe.elementwise("divide", -1.0, bias, bias), 1.0, bias)
            biases.append(bias)
        scale = self.problem.scale
        for bias in biases:
            recipe.elementwise("add", scores, bias, scores, a_scale=scale)
            scale = 1.0
        return scores if scale == 1 else recipe.copy(scores, scores, scale)

    def _subtract(self, scores: Slot, shift: Slot) -> None:
        """The shift of a query with no key is -inf, which must not meet its scores of -inf."""
        lowest = float(numpy.finfo(self.real).min)
        shift = self.recipe.elementwise("max", shift, lowest, self._column("shift", scores))
        self.recipe.elementwise("subtract", scores, shift, scores)

    def _weights(self, block: _Block, q: Slot) -> Slot:
        """The softmax, from the reserve."""
        recipe, p = self.recipe, self._scores(block, q)
        self._subtract(p, recipe["log_sum"][:, :, block.queries, None])
        # Beside a huge mask, a reserve that was rounded differently must not make them overflow.
        return recipe.activate(recipe.elementwise("min", p, 0.0, p), p, "exp")

    def _mean(self, block: _Block) -> Slot:
        """`dy . y`, which is each query's weighted mean of the weights' gradients."""
        y, dy = (self._rows(name, block, self.real) for name in ("y", "dy"))
        self.recipe.elementwise("multiply", y, dy, y)
        return reduce_into(self.recipe, "sum", y, self._column("mean", y))

    # Steps

    def _stacked(self, packed: Slot) -> Slot:
        """One matrix for the query heads that share a key head."""
        return packed.reshape((*self.problem.k.shape[:2], -1, packed.shape[3]))

    def _product(self, by_query: Slot, by_key: Slot, result: Slot) -> Slot:
        self.recipe.matmul(self._stacked(by_query), by_key, self._stacked(result))
        return result

    def _by_query(self, name: str, weights: Slot, by_key: Slot) -> Slot:
        shape = *weights.shape[:3], by_key.shape[3]
        return self._product(weights, by_key, self._like_rows(name, shape, self.real))

    def _add_by_key(self, total: Slot, weights: Slot, by_query: Slot) -> None:
        a, b = _transposed(self._stacked(weights)), self._stacked(by_query)
        self.recipe.matmul(a, b, total, accumulate=True)

    def _factor(self, x: Slot) -> Slot:
        """The scores in the operands' type, for a product."""
        if x.dtype == self.problem.dtype:
            return x
        return self.recipe.copy(x, self._like_scores("factor", x.shape, self.problem.dtype))

    def _rows(self, name: str, block: _Block, dtype: DType | None = None) -> Slot:
        """A packed copy of a block's part of an operand."""
        part = self.recipe[name][:, :, block.queries]
        return self.recipe.copy(part, self._like_rows(name, part.shape, dtype or part.dtype))

    # Temporaries. All blocks share the one of each name and type.

    def _total(self, output: Slot) -> Slot:
        is_wide = output.dtype == self.real
        return output if is_wide else self.recipe.temporary(TensorSpec(output.shape, self.real))

    def _like_scores(self, name: str, shape: Shape, dtype: DType) -> Slot:
        return self._buffer(name, shape, dtype, self.room)

    def _like_rows(self, name: str, shape: Shape, dtype: DType) -> Slot:
        return self._buffer(name, shape, dtype, self.rows * shape[3])

    def _column(self, name: str, x: Slot) -> Slot:
        return self._like_rows(name, (*x.shape[:3], 1), self.real)

    def _buffer(self, name: str, shape: Shape, dtype: DType, for_each_head: int) -> Slot:
        if (name, dtype) not in self._buffers:
            spec = TensorSpec((shape[0] * shape[1] * for_each_head,), dtype)
            self._buffers[name, dtype] = self.recipe.temporary(spec)
        return self._buffers[name, dtype][: math.prod(shape)].reshape(shape)


_HANDLES = {*WITH_ANY_TYPE, *ATTENTION_BACKWARD.features}

RECOMPUTED_LOG_SUM = Lowering("recomputed_log_sum", AttentionProblem, recomputed_log_sum, None)
QUERY_BLOCKS = Lowering("query_blocks", AttentionProblem, query_blocks, _HANDLES)
