"""Checks of resizing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import attrs
import numpy

from dnnbackend.conformance.bounds.model import EXACT, Context, Errors, sum_error
from dnnbackend.conformance.case import Case, Data, typical_image
from dnnbackend.conformance.registry import Adjoint, Checks, register_checks
from dnnbackend.ops import resize as ops
from dnnbackend.ops.resampling import Taps
from dnnbackend.ops.resize import ALIGN_CORNERS, LINEAR_RESIZE, ResizeMode, ResizeProblem
from dnnbackend.reference.formulas.resize import weighted_sums
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import Shape, TensorSpec

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


def draw_shapes(d: CaseBuilder) -> tuple[Shape, Shape]:
    """The shapes of x and y. Along each axis, either may be the longer."""
    x = d.image()
    if max(x) > 1000:
        y = (*x[:2], *(size * d.pick(2, 1) if d.flag() else 1 + (size > 1) for size in x[2:]))
    elif d.sometimes(3):
        factor = d.pick(2, 3, 4) if len(x) < 5 else 2
        y = (*x[:2], *(size * factor for size in x[2:]))
    else:
        y = (*x[:2], *(d.pick(1, 2, 3, 4, 5, 7, 12 if len(x) < 5 else 6) for _ in x[2:]))
    return (y, x) if d.sometimes(3) else (x, y)


def _stated(kind: str, x: TensorSpec, y: TensorSpec, mode: str, align: bool) -> ResizeProblem:
    if kind == "backward":
        return ops.resize_backward(y, x.shape, mode, align)
    return ops.resize(x, y.shape[2:], mode, align)


def _draw(kind: str, d: CaseBuilder) -> Case:
    x, y = map(d.tensor, draw_shapes(d))
    mode = "linear" if d.has(LINEAR_RESIZE) else "nearest"
    return d.case(_stated(kind, x, y, mode, mode == "linear" and d.has(ALIGN_CORNERS)))


def _fixed(kind: str, dtype: DType) -> Iterator[Case]:
    def case(x: Shape, size: Shape, mode: str, align: bool = False) -> Case:
        y = TensorSpec((*x[:2], *size), dtype)
        return Case(_stated(kind, TensorSpec(x, dtype), y, mode, align))

    yield case(typical_image(dtype).shape, (16, 16), "nearest")
    for align in False, True:
        yield case((1, 2, 5, 7), (9, 3), "linear", align)
    yield case((1, 2, 2), (82,), "nearest")  # float32 rounds 41 * (2 / 82) to just under 1
    yield case((1, 2, 3, 7), (5, 3), "nearest")
    yield attrs.evolve(case((2, 3, 4, 4), (7, 4), "linear", True), data=Data.NON_FINITE)
    yield case((1, 1, 3000), (5000,), "linear")  # float32 positions would lose digits


def _terms(problem: ResizeProblem) -> int:
    width = 2 if problem.mode == ResizeMode.LINEAR else 1
    if problem.kind == "forward":
        return int(width ** len(problem.sizes))
    # Aligned corners spread `y` over one element less of `x`.
    spread = ((new, max(old - problem.align_corners, 1)) for old, new in problem.sizes)
    return math.prod(min(-(-width * new // old), new) for new, old in spread)


def _bound(problem: ResizeProblem, given: Context) -> Errors:
    if problem.mode == ResizeMode.NEAREST and problem.kind == "forward":
        return {"y": EXACT}
    [(name, magnitude)] = given.magnitudes(problem).items()
    error = sum_error(_terms(problem), magnitude, problem.dtype)
    if problem.mode == ResizeMode.LINEAR:  # a weight may be one minus another, however small it is

        def unweighted(old: int, new: int) -> Taps:
            taps = problem.taps(old, new)
            return taps._replace(weights=numpy.ones_like(taps.weights))

        reached = weighted_sums(problem, unweighted, abs(getattr(given, problem.input_names[0])))
        error += sum_error(len(problem.sizes), reached, problem.dtype)
    return {name: error}


def _forward(problem: ResizeProblem) -> ResizeProblem:
    return attrs.evolve(problem, kind="forward", y=problem.y.like())


register_checks(
    ops.RESIZE, Checks(partial(_draw, "forward"), _bound, partial(_fixed, "forward"), terms=_terms)
)
register_checks(
    ops.RESIZE_BACKWARD,
    Checks(
        partial(_draw, "backward"),
        _bound,
        partial(_fixed, "backward"),
        terms=_terms,
        adjoint=Adjoint("dx", "x", _forward),
    ),
)
