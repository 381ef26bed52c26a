"""Attention as the graphs of small operations that cuDNN recognises, and runs as fused kernels.

It matches them by their form, so the operations and their order cannot be simplified.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from dnnbackend.cuda.descriptor import Descriptor
from dnnbackend.cuda.enums import DataType, Kind, PointwiseMode, ReduceOperator
from dnnbackend.cuda.graph import Graph
from dnnbackend.gpu.kernels.source import VECTOR_BYTES
from dnnbackend.ops.attention import AttentionProblem
from dnnbackend.runtime.dtypes import DType, bool_, int32
from dnnbackend.runtime.spec import Shape, TensorSpec, packed_strides

_RANK = 4
_POINTWISE_INPUTS = "OPERATION_POINTWISE_BDESC", "OPERATION_POINTWISE_TDESC"


class _Node(NamedTuple):
    tensor: Descriptor
    shape: Shape
    strides: Shape


def _swapped(values: Shape) -> Shape:
    return *values[:2], values[3], values[2]


def four_axes(spec: TensorSpec) -> tuple[Shape, Shape]:
    """A shape and strides for cuDNN, which checks the stride of an axis of size 1 too."""
    pairs = [(1, 0)] * (_RANK - spec.rank) + list(zip(spec.shape, spec.strides, strict=True))
    shape, strides, reach = tuple(size for size, _ in pairs), [], 1
    for size, step in reversed(pairs):
        strides.append(step if size > 1 else reach)
        reach = max(reach, size * strides[-1])
        reach += -reach % (VECTOR_BYTES // spec.dtype.itemsize)
    return shape, tuple(reversed(strides))


class _Builder:
    """Each method adds one operation, and returns its result: `into`, or an intermediate."""

    def __init__(self, graph: Graph, problem: AttentionProblem) -> None:
        self.graph, self.problem = graph, problem
        self.per_query = *problem.q.shape[:3], 1
        self.scale = self.constant(problem.scale)

    def operand(self, name: str, transposed: bool = False) -> _Node:
        shape, strides = four_axes(self.problem.operands[name])
        if transposed:
            shape, strides = _swapped(shape), _swapped(strides)
        return _Node(self.graph.operand(name, shape, strides), shape, strides)

    def mask(self) -> _Node:
        """With a row for each query. The backward kernel reads that many, whatever its shape."""
        (*outer, rows, keys), (*steps, step, _) = four_axes(self.problem.operands["mask"])
        shape, strides = (*outer, self.per_query[2], keys), (*steps, step if rows > 1 else 0, 1)
        return _Node(self.graph.operand("mask", shape, strides), shape, strides)

    def log_sum(self) -> _Node:
        shape, strides = self.per_query, packed_strides(self.per_query)
        return _Node(self.graph.operand("log_sum", shape, strides), shape, strides)

    def intermediate(self, shape: Shape, dtype: DType | None = None) -> _Node:
        strides = packed_strides(shape)
        return _Node(self.graph.intermediate(shape, strides, dtype), shape, strides)

    def temporary(self, shape: Shape) -> _Node:
        return _Node(self.graph.temporary(shape), shape, packed_strides(shape))

    def constant(self, value: float) -> _Node:
        return _Node(self.graph.constant(value, _RANK), (1,) * _RANK, (1,) * _RANK)

    def apply(
        self, mode: str, x: _Node, *others: _Node, into: _Node | None = None, **settings: Any
    ) -> _Node:
        y = into or self.intermediate(x.shape)
        inputs = {name: each.tensor for name, each in zip(_POINTWISE_INPUTS, others, strict=False)}
        self.graph.add_pointwise(PointwiseMode[mode], x.tensor, y.tensor, settings, **inputs)
        return y

    def matmul(self, a: _Node, b: _Node, into: _Node | None = None) -> _Node:
        graph, y = self.graph, into or self.intermediate((*a.shape[:3], b.shape[3]))
        graph.add(
            Kind.OPERATION_MATMUL,
            OPERATION_MATMUL_DESC=graph.describe(Kind.MATMUL, MATMUL_COMP_TYPE=graph.compute_type),
            OPERATION_MATMUL_ADESC=a.tensor,
            OPERATION_MATMUL_BDESC=b.tensor,
            OPERATION_MATMUL_CDESC=y.tensor,
        )
        return y

    def reduce(self, operator: str, x: _Node, into: _Node | None = None) -> _Node:
        """Over the axes that the result lacks: by default, the last."""
        graph, y = self.graph, into or self.intermediate(self.per_query)
        reduction = graph.describe(
            Kind.REDUCTION,
            REDUCTION_OPERATOR=ReduceOperator[operator],
            REDUCTION_COMP_TYPE=graph.compute_type,
        )
        graph.add(
            Kind.OPERATION_REDUCTION,
            OPERATION_REDUCTION_DESC=reduction,
            OPERATION_REDUCTION_XDESC=x.tensor,
            OPERATION_REDUCTION_YDESC=y.tensor,
        )
        return y

    def transposed(self, x: _Node) -> _Node:
        """In the data's type, for a product."""
        shape, strides = _swapped(x.shape), _swapped(x.strides)
        y = self.graph.intermediate(shape, strides, self.problem.dtype)
        self.graph.add(
            Kind.OPERATION_RESHAPE, OPERATION_RESHAPE_XDESC=x.tensor, OPERATION_RESHAPE_YDESC=y
        )
        return _Node(y, shape, strides)

    def scores(self, q: _Node, k_transposed: _Node) -> _Node:
        scores = self.apply("MUL", self.matmul(q, k_transposed), self.scale)
        return self.apply("ADD", scores, self.mask()) if self.problem.mask else scores

    def hide_later_keys(self, scores: _Node) -> _Node:
        if not self.problem.causal:
            return scores
        query, key = (
            self.apply(
                "GEN_INDEX", scores, into=self.intermediate(scores.shape, int32), POINTWISE_AXIS=at
            )
            for at in (2, 3)
        )
        is_seen = self.intermediate(scores.shape, bool_)
        self.apply("CMP_GE", query, key, into=is_seen, POINTWISE_MATH_PREC=DataType.BOOLEAN)
        return self.apply("BINARY_SELECT", scores, self.constant(-math.inf), is_seen)

    def key_gradient(self, weights: _Node, values: _Node, name: str) -> None:
        """`weights.T @ values`, summed over the query heads that share a key head."""
        weights, gradient = self.transposed(weights), self.operand(name)
        if self.problem.heads_per_key == 1:
            self.matmul(weights, values, gradient)
        else:
            parts = self.intermediate((*weights.shape[:3], values.shape[3]), self.problem.dtype)
            self.reduce("ADD", self.matmul(weights, values, parts), gradient)


def forward(graph: Graph, problem: AttentionProblem, scales: Mapping[str, float]) -> None:
    g = _Builder(graph, problem)
    scores = g.hide_later_keys(g.scores(g.operand("q"), g.operand("k", transposed=True)))
    largest = g.reduce("MAX", scores)
    powers = g.apply("EXP", g.apply("SUB", scores, largest))
    divisor = g.reduce("ADD", powers)
    g.apply("ADD", largest, g.apply("LOG", divisor), into=g.log_sum() if problem.log_sum else None)
    weights = g.apply("DIV", powers, divisor, into=g.intermediate(scores.shape, problem.dtype))
    g.matmul(weights, g.operand("v"), g.operand("y"))


def backward(graph: Graph, problem: AttentionProblem, scales: Mapping[str, float]) -> None:
    g = _Builder(graph, problem)
    q, k, dy = g.operand("q"), g.operand("k", transposed=True), g.operand("dy")
    dot = g.reduce("ADD", g.apply("MUL", dy, g.operand("y")))
    dot = g.apply("MUL", dot, g.constant(1), into=g.temporary(g.per_query))
    weights = g.apply("EXP", g.hide_later_keys(g.apply("SUB", g.scores(q, k), g.log_sum())))
    g.key_gradient(weights, dy, "dv")
    dweights = g.matmul(dy, g.operand("v", transposed=True))
    dscores = g.apply("MUL", g.apply("SUB", dweights, dot), weights)
    if problem.dmask:
        g.reduce("ADD", dscores, g.operand("dmask"))
    dscores = g.apply("MUL", dscores, g.scale)
    g.key_gradient(dscores, q, "dk")
    if problem.dmask:
        g.matmul(dscores, g.transposed(k), g.operand("dq"))
    else:  # summing dq in float32 selects the kernel whose workspace grows only with the length
        dq = g.matmul(dscores, g.transposed(k), g.temporary(q.shape))
        g.apply("IDENTITY", dq, into=g.operand("dq"))
