"""Checks of recurrent networks, whose errors build up along the sequence."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import attrs
import numpy

from dnnbackend.arguments import as_instance
from dnnbackend.conformance.bounds.model import EXACT, Context, Errors, roundoff
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.conformance.scope import THIN_SIZES
from dnnbackend.ops import rnn as ops
from dnnbackend.ops.dropout import DropoutState
from dnnbackend.ops.features import Feature
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnCell, RnnDescriptor
from dnnbackend.planning.runner import Trait
from dnnbackend.runtime.dtypes import HALVES, Array, DType, accumulator, store
from dnnbackend.runtime.spec import TensorSpec

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


LONG_SIZES = THIN_SIZES[:2]  # the longest is too slow for the oracle's step-by-step loop


def draw_descriptor(d: CaseBuilder) -> RnnDescriptor:
    cell, hidden = d.pick(RnnCell.LSTM, RnnCell.GRU, *RnnCell), d.pick(1, 3, 8, 5)
    skip_input, layers = d.has(Feature.SKIP_INPUT, 5), d.pick(1, 2, 2, 3)
    projects = cell == RnnCell.LSTM and hidden > 1 and d.has(Feature.PROJECTION, 4)
    return RnnDescriptor(
        cell,
        input_size=hidden if skip_input else d.pick(1, 2, 8, 7),
        hidden_size=hidden,
        num_layers=layers,
        bidirectional=d.has(Feature.BIDIRECTIONAL),
        bias=not d.sometimes(4),
        skip_input=skip_input,
        projection_size=d.pick(*range(1, hidden)) if projects else 0,
        dropout=0.5 if layers > 1 and d.has(Feature.DROPOUT, 4) else 0.0,
    )


def draw_lengths(d: CaseBuilder, steps: int, batch: int) -> list[int]:
    """A long batch repeats a few lengths, so that it takes few draws."""
    few = [d.pick(steps, steps // 2, steps - 1, 1, 0, steps) for _ in range(min(batch, 5))]
    return (few * batch)[:batch]


def _state(d: CaseBuilder, spec: TensorSpec | None) -> TensorSpec | None:
    return d.parameter(spec.shape) if spec and d.pick(False, True, True) else None


def _draw_problem(d: CaseBuilder, training: bool) -> RnnProblem:
    descriptor, sizes = draw_descriptor(d), [d.pick(1, 3, 2, 5), d.batch()]
    if descriptor.cell != RnnCell.RELU:  # nothing bounds a ReLU's state over a long sequence
        sizes = d.thin(sizes, LONG_SIZES)
    if sizes[0] in LONG_SIZES:
        descriptor = attrs.evolve(descriptor, num_layers=1, dropout=0.0)
    x, params = (
        d.parameter((*sizes, descriptor.input_size)),
        d.parameter([descriptor.parameter_count]),
    )
    plain = ops.rnn_forward(x, params, None, None, descriptor, False)
    return ops.rnn_forward(x, params, _state(d, plain.h), _state(d, plain.c), descriptor, training)


def _rnn_case(d: CaseBuilder, problem: RnnProblem) -> Case:
    lengths = draw_lengths(d, *problem.x.shape[:2]) if d.pick(False, True, True) else None
    # Rounding a 16-bit state can flip a ReLU's slope; on small integers nothing is rounded.
    kinds = [Data.INTEGERS] if d.dtype in HALVES else [Data.NORMAL, Data.INTEGERS]
    data = kinds if problem.rnn.cell == RnnCell.RELU else [Data.NORMAL]
    return d.case(problem, data, lengths=lengths, dropout_state=DropoutState(d.pick(*range(10))))


def _draw_forward(d: CaseBuilder) -> Case:
    return _rnn_case(d, _draw_problem(d, training=d.flag()))


def _draw_backward(d: CaseBuilder) -> Case:
    f = _draw_problem(d, training=True)
    given = d.parameter(f.y.shape), d.parameter(f.y.shape), _state(d, f.h), _state(d, f.c)
    return _rnn_case(d, ops.rnn_backward(f.x, f.params, f.h0, f.c0, *given, f.rnn, None))


def _fixed(kind: str, dtype: DType) -> Iterator[Case]:
    def problem(rnn: RnnDescriptor) -> Problem:
        x = TensorSpec((4, 3, rnn.input_size), dtype)
        params = TensorSpec([rnn.parameter_count], dtype)
        forward = ops.rnn_forward(x, params, None, None, rnn, training=False)
        if kind == "forward":
            return forward
        return ops.rnn_backward(x, params, None, None, forward.y, forward.y, None, None, rnn, None)

    yield Case(problem(RnnDescriptor("lstm", 8, 8)))
    for cell in "lstm", "gru":
        yield Case(problem(RnnDescriptor(cell, 3, 4, bidirectional=True)), {"lengths": [2, 4, 0]})


def _adjust(case: Case, arrays: dict[str, Array], rng: numpy.random.Generator) -> None:
    """Shrinks the data so that the recurrence stays bounded, and puts NaN past each length."""
    problem = as_instance("problem", case.problem, RnnProblem)
    for name, array in arrays.items():
        if case.data == Data.NORMAL:
            store(array, array.astype(float) / 2)
        elif name != "params":
            store(array, numpy.sign(array.astype(float)))
    for part in problem.rnn.unpack(arrays["params"]):
        inputs = part.shape[1] if part.ndim == 2 else 4
        if case.data == Data.NORMAL:
            store(part, part.astype(float) / math.sqrt(2 * inputs))
        else:
            kept = rng.random(part.shape) < 0.8 / inputs
            store(part, numpy.sign(part.astype(float)) * kept)
    if (lengths := case.values.get("lengths")) is not None:
        past = numpy.arange(problem.x.shape[0])[:, None] >= numpy.array(lengths)
        for name in arrays.keys() & {"x", "dy"}:
            arrays[name][past] = numpy.nan


def _training_pass(problem: RnnProblem) -> Problem:
    return attrs.evolve(problem, kind="training", h=problem.dh0, c=problem.dc0, origin=None)


def _bound(problem: RnnProblem, given: Context) -> Errors:
    """A statistical allowance, relative to each result's largest element.

    Gates and states may be rounded to the operands' type at every step of every layer.
    """
    steps, batch, _ = problem.x.shape
    unit = 2 * roundoff(problem.dtype) + 16 * roundoff(accumulator(problem.dtype))
    if Trait.TF32 in given.traits:
        unit += 2**-10
    growth = math.sqrt(steps * problem.rnn.num_layers + 3) * (
        2 if problem.kind == "backward" else 1
    )
    errors: Errors = {
        name: unit * growth * max(abs(values).max(), 1)
        for name, values in given.oracle(problem).items()
    }
    running = numpy.arange(steps)[:, None, None] < given.lengths.reshape(batch, 1)
    for name in errors.keys() & {"y", "dx"}:
        errors[name] = numpy.where(running, errors[name], EXACT)
    return errors


# `_adjust` keeps the sums small, so the data need not be thinned for their length.
_checks = partial(Checks, terms=lambda problem: 1, adjust=_adjust)

register_checks(ops.RNN_FORWARD, _checks(_draw_forward, _bound, partial(_fixed, "forward")))
register_checks(
    ops.RNN_BACKWARD,
    _checks(_draw_backward, _bound, partial(_fixed, "backward"), forward=_training_pass),
)
