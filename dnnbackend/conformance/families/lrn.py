"""Checks of local response normalisation."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from dnnbackend.conformance.bounds.model import Context, Errors, rounding, roundoff, sum_error
from dnnbackend.conformance.case import FINITE, Case, typical_image
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import lrn as ops
from dnnbackend.ops.lrn import LrnDescriptor, LrnMode, LrnProblem
from dnnbackend.reference.formulas.lrn import backward_terms
from dnnbackend.runtime.dtypes import DType, accumulator
from dnnbackend.runtime.spec import Shape
from dnnbackend.support.describing import describe

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


SETTINGS: dict[str, tuple[Any, ...]] = {
    "size": (3, 5, 1, 2, 4, 9),
    "alpha": (1.0, 1e-4, 0.3),
    "beta": (0.75, 1.0, 0.5),
    "bias": (1.0, 2.0, 0.25),
    "mode": tuple(LrnMode),
}


def _draw_shape(d: CaseBuilder) -> tuple[Shape, LrnDescriptor]:
    descriptor = LrnDescriptor(**{name: d.pick(*choices) for name, choices in SETTINGS.items()})
    return d.image(2) if descriptor.mode == LrnMode.WITHIN_CHANNEL else d.image(), descriptor


def _draw(d: CaseBuilder) -> Case:
    shape, descriptor = _draw_shape(d)
    return d.case(ops.lrn(d.tensor(shape), descriptor))


def _draw_backward(d: CaseBuilder) -> Case:
    shape, descriptor = _draw_shape(d)
    x, y, dy = d.tensor(shape), d.tensor(shape, writable=True), d.tensor(shape)
    return d.case(ops.lrn_backward(x, y, dy, descriptor), FINITE)


def _fixed(operation: str, operands: int, dtype: DType) -> Iterator[Case]:
    yield Case(describe(operation, *[typical_image(dtype)] * operands, LrnDescriptor(5, alpha=1)))


def _relative_error(problem: LrnProblem) -> float:
    """The base is a sum of positive terms, and its power may be taken through exp and log."""
    count = problem.lrn.size ** len(problem.lrn.axes)
    return float(sum_error(count + 4, abs(problem.lrn.beta) + 2, problem.dtype)) + 16 * roundoff(
        accumulator(problem.dtype)
    )


def _bound(problem: LrnProblem, given: Context) -> Errors:
    return {"y": _relative_error(problem) * abs(given.oracle(problem)["y"])}


def _bound_backward(problem: LrnProblem, given: Context) -> Errors:
    direct, indirect = map(abs, backward_terms(problem.lrn, abs(given.x), abs(given.dy)))
    # The indirect part may be worked out from y, which is rounded to the operands' type.
    error = _relative_error(problem) * (direct + indirect)
    return {"dx": error + rounding(indirect, problem.dtype)}


register_checks(ops.LRN, Checks(_draw, _bound, partial(_fixed, "lrn", 1)))
register_checks(
    ops.LRN_BACKWARD,
    Checks(
        _draw_backward,
        _bound_backward,
        partial(_fixed, "lrn_backward", 3),
        forward=lambda problem: attrs.evolve(problem, kind="forward"),
    ),
)
