"""Checks of the CTC loss."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy

from dnnbackend.conformance.bounds.model import EXACT, Context, Errors, sum_error
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.families.rnn import LONG_SIZES, draw_lengths
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import ctc as ops
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.support.describing import describe

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


def _draw(d: CaseBuilder) -> Case:
    steps, batch, symbols = d.thin([d.pick(1, 6, 3, 14), d.batch(), d.pick(1, 2, 6)], LONG_SIZES)
    blank = d.pick(0, 0, symbols, 1)
    classes = [each for each in range(symbols + 1) if each != blank]
    few = [d.several(classes, most=min(steps // 2 + 1, 8)) for _ in range(min(batch, 5))]
    stretch = steps // 20 + 1
    labels = [label * stretch for label in (few * batch)[:batch]]
    return d.case(
        ops.ctc_loss(d.parameter((steps, batch, symbols + 1)), blank, d.sometimes(3)),
        (Data.NORMAL, Data.INTEGERS, Data.NORMAL, Data.LARGE_MEAN),
        labels=[symbol for label in labels for symbol in label],
        label_lengths=[len(label) for label in labels],
        input_lengths=draw_lengths(d, steps, batch),
    )


def _fixed(dtype: DType) -> Iterator[Case]:
    values = {"labels": [1, 2, 2, 3, 4], "label_lengths": [3, 2], "input_lengths": [8, 6]}
    yield Case(describe("ctc_loss", TensorSpec((8, 2, 5), dtype)), values)


def _bound(problem: CtcProblem, given: Context) -> Errors:
    """Each step may round a log-probability, which is about as large as the loss."""
    lengths, loss = given.targets.input_lengths, given.oracle(problem)["loss"]
    largest = numpy.nan_to_num(abs(given.logits), posinf=0).max((0, 2))
    size = numpy.nan_to_num(loss, posinf=0) + largest + math.log(problem.logits.shape[2]) + 1
    error = sum_error(int(lengths.max()) + 2, size, problem.dtype)
    running = numpy.arange(problem.logits.shape[0])[:, None] < lengths
    gradient = numpy.where(running & given.targets.feasible, 2 * error, EXACT)
    return {
        "loss": numpy.where(given.targets.feasible, error, EXACT),
        "gradient": gradient[..., None],
    }


register_checks(ops.CTC_LOSS, Checks(_draw, _bound, _fixed))
