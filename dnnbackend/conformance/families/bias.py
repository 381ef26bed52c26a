"""Checks of a bias's gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dnnbackend.conformance.bounds.sums import linear
from dnnbackend.conformance.case import Case, typical_image
from dnnbackend.conformance.registry import Adjoint, Checks, register_checks
from dnnbackend.ops import bias as ops
from dnnbackend.ops.bias import BiasGradientProblem
from dnnbackend.ops.composite import bias_add
from dnnbackend.ops.features import Feature
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType
from dnnbackend.support.describing import describe

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


def _draw(d: CaseBuilder) -> Case:
    dy = d.tensor(d.image(2, 0, 1, 3))
    return d.case(ops.convolve_backward_bias(dy, d.has(Feature.ACCUMULATE, 3)))


def _fixed(dtype: DType) -> Iterator[Case]:
    yield Case(describe("convolve_backward_bias", typical_image(dtype)))


def _forward(problem: BiasGradientProblem) -> Problem:
    return bias_add(problem.dy.like(), problem.db)


register_checks(
    ops.CONVOLVE_BACKWARD_BIAS,
    Checks(
        _draw,
        linear,
        _fixed,
        terms=lambda problem: problem.dy.size // problem.db.size + 1,
        adjoint=Adjoint("db", "bias", _forward, zeroed=("x",)),
    ),
)
