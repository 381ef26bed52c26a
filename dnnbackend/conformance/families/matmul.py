"""Checks of matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dnnbackend.conformance.bounds.sums import linear
from dnnbackend.conformance.case import FINITE, Case
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import matmul as ops
from dnnbackend.ops.features import Feature
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import TensorSpec

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


def draw_matrix(d: CaseBuilder, shape: list[int], dtype: DType | None = None) -> TensorSpec:
    if len(shape) == 2 and d.has(Feature.STRIDED, 3):
        return TensorSpec(shape, d.dtype if dtype is None else dtype, (1, max(shape[0], 1)))
    return d.parameter(shape, dtype)


def draw_sizes(d: CaseBuilder) -> tuple[list[int], int, int, int]:
    """The batch axes, and then M, K and N."""
    rows, depth, columns = d.thin([d.pick(1, 3, 8, 17, 40, 16, 5, 3, 8, 17, 0) for _ in range(3)])
    return [d.pick(1, 2, 3) for _ in range(d.rank(0, 0, 1, 2))], rows, depth, columns


def _draw(d: CaseBuilder) -> Case:
    batch, rows, depth, columns = draw_sizes(d)
    other = [d.pick(n, 1) for n in batch[d.pick(0, 1, 2) :]] if d.has(Feature.BROADCAST) else batch
    a, b = draw_matrix(d, [*batch, rows, depth]), draw_matrix(d, [*other, depth, columns])
    return d.case(ops.matmul(a, b, d.has(ops.ACCUMULATE_PRODUCT, 3)), FINITE)


def _fixed(dtype: DType) -> Iterator[Case]:
    yield Case(ops.matmul(TensorSpec((8, 8), dtype), TensorSpec((8, 8), dtype)))
    yield Case(ops.matmul(TensorSpec((5, 1), dtype), TensorSpec((1, 7), dtype)))
    # Attention's heads are two batch axes that do not merge into one.
    queries = TensorSpec((2, 3, 5, 8), dtype, (120, 8, 24, 1))
    keys = TensorSpec((2, 3, 8, 5), dtype, (120, 8, 1, 24))
    yield Case(ops.matmul(queries, keys, accumulate=True))


def _terms(problem: ops.MatmulProblem) -> int:
    return max(problem.a.shape[-1] + problem.accumulate, 1)


register_checks(ops.MATMUL, Checks(_draw, linear, _fixed, terms=_terms))
