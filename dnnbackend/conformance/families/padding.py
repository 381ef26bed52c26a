"""Checks of `pad`, its gradient, and `slice`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dnnbackend.conformance.bounds.model import EXACT, Context, Errors
from dnnbackend.conformance.bounds.sums import linear
from dnnbackend.conformance.case import Case, typical_image
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import padding as ops
from dnnbackend.ops.composite import BorderProblem, slice_
from dnnbackend.ops.padding import PaddingProblem, PadMode
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType
from dnnbackend.support.describing import describe

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder

_UNEVEN = (2, 0), (3, 7)  # the last is the widest reflection of the typical image


def _draw_mode(d: CaseBuilder) -> PadMode:
    return d.pick(PadMode.CONSTANT, *(mode for mode in PadMode if mode not in d.scope.without))


def _draw_padding(d: CaseBuilder, mode: PadMode) -> BorderProblem:
    shape = d.image()
    widths = (0, 1) if max(shape) > 1000 else (0, 1, 2, 3)
    amounts = [
        [min(d.pick(*widths), ops.widest_border(mode, size)) for _ in range(2)]
        for size in shape[2:]
    ]
    return ops.pad(d.tensor(shape), amounts, mode)


def _draw_pad(d: CaseBuilder) -> Case:
    if (mode := _draw_mode(d)) != PadMode.CONSTANT:
        return d.case(_draw_padding(d, mode))
    return d.case(_draw_padding(d, mode), value=d.pick(0, -1.5, -math.inf, 300))


def _draw_pad_backward(d: CaseBuilder) -> Case:
    forward = _draw_padding(d, mode := _draw_mode(d))
    return d.case(ops.pad_backward(d.tensor(forward.y.shape), forward.amounts, mode))


def _draw_slice(d: CaseBuilder) -> Case:
    padding = _draw_padding(d, PadMode.CONSTANT)
    return d.case(slice_(d.tensor(padding.y.shape), padding.amounts))


def _fixed_pad(dtype: DType) -> Iterator[Case]:
    yield Case(describe("pad", typical_image(dtype), 1))
    for mode in sorted(ops.MODE_FEATURES):
        yield Case(ops.pad(typical_image(dtype), _UNEVEN, mode))


def _fixed_pad_backward(dtype: DType) -> Iterator[Case]:
    for mode in PadMode:
        yield Case(ops.pad_backward(ops.pad(typical_image(dtype), _UNEVEN, mode).y, _UNEVEN, mode))


def _fixed_slice(dtype: DType) -> Iterator[Case]:
    yield Case(describe("slice", typical_image(dtype), 1))


def _copied(problem: Problem, given: Context) -> Errors:
    return {"y": EXACT}


def _most_copies(problem: PaddingProblem) -> int:
    return math.prod(1 + sum(pair) for pair in problem.amounts)


register_checks(ops.PAD, Checks(_draw_pad, _copied, _fixed_pad))
register_checks(
    ops.PAD_BACKWARD, Checks(_draw_pad_backward, linear, _fixed_pad_backward, terms=_most_copies)
)
register_checks(ops.SLICE, Checks(_draw_slice, _copied, _fixed_slice))
