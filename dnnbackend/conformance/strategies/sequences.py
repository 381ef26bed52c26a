"""Cases for RNN and CTC."""

import attrs
from hypothesis import strategies as st

from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.strategies.common import Drawer, batches, sometimes
from dnnbackend.conformance.strategies.scope import EVERYTHING, THIN_SIZES, Scope
from dnnbackend.ops import ctc, rnn
from dnnbackend.ops.dropout import DropoutState
from dnnbackend.ops.problem import Feature
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnCell, RnnDescriptor
from dnnbackend.runtime.dtypes import HALVES
from dnnbackend.runtime.spec import TensorSpec

_LONG = THIN_SIZES[:2]  # the oracle takes its steps one by one


def _descriptor(d: Drawer) -> RnnDescriptor:
    cell, hidden = d.pick(RnnCell.LSTM, RnnCell.GRU, *RnnCell), d.pick(1, 3, 8, 5)
    skip_input, layers = d.has(Feature.SKIP_INPUT, 5), d.pick(1, 2, 2, 3)
    projects = cell == RnnCell.LSTM and hidden > 1 and d.has(Feature.PROJECTION, 4)
    return RnnDescriptor(
        cell,
        input_size=hidden if skip_input else d.pick(1, 2, 8, 7),
        hidden_size=hidden,
        num_layers=layers,
        bidirectional=d.has(Feature.BIDIRECTIONAL),
        bias=not d.draw(sometimes(4)),
        skip_input=skip_input,
        projection_size=d.pick(*range(1, hidden)) if projects else 0,
        dropout=0.5 if layers > 1 and d.has(Feature.DROPOUT, 4) else 0.0,
    )


@st.composite
def rnn_descriptors(draw: st.DrawFn, scope: Scope = EVERYTHING) -> RnnDescriptor:
    return _descriptor(Drawer(draw, scope))


def _lengths(d: Drawer, steps: int, batch: int) -> list[int]:
    """A long batch repeats a few lengths, so that it takes few draws."""
    few = [d.pick(steps, steps // 2, steps - 1, 1, 0, steps) for _ in range(min(batch, 5))]
    return (few * batch)[:batch]


def _state(d: Drawer, spec: TensorSpec | None) -> TensorSpec | None:
    return d.parameter(spec.shape) if spec and d.pick(False, True, True) else None


def _forward(d: Drawer, training: bool) -> RnnProblem:
    descriptor, sizes = _descriptor(d), [d.pick(1, 3, 2, 5), d.draw(batches)]
    if descriptor.cell != RnnCell.RELU:  # nothing bounds a ReLU's state over a long sequence
        sizes = d.thin(sizes, _LONG)
    if sizes[0] in _LONG:
        descriptor = attrs.evolve(descriptor, num_layers=1, dropout=0.0)
    x, params = (
        d.parameter((*sizes, descriptor.input_size)),
        d.parameter([descriptor.parameter_count]),
    )
    plain = rnn.rnn_forward(x, params, None, None, descriptor, False)
    return rnn.rnn_forward(x, params, _state(d, plain.h), _state(d, plain.c), descriptor, training)


def _rnn_case(d: Drawer, problem: RnnProblem) -> Case:
    lengths = _lengths(d, *problem.x.shape[:2]) if d.pick(False, True, True) else None
    # Rounding a 16-bit state can flip a ReLU's slope; on small integers nothing is rounded.
    kinds = [Data.NORMAL] * (d.dtype not in HALVES) + [Data.INTEGERS]
    data = kinds if problem.rnn.cell == RnnCell.RELU else [Data.NORMAL]
    return d.case(problem, data, lengths=lengths, dropout_state=DropoutState(d.pick(*range(10))))


def rnn_forward(d: Drawer) -> Case:
    return _rnn_case(d, _forward(d, training=d.draw(st.booleans())))


def rnn_backward(d: Drawer) -> Case:
    f = _forward(d, training=True)
    given = d.parameter(f.y.shape), d.parameter(f.y.shape), _state(d, f.h), _state(d, f.c)
    return _rnn_case(d, rnn.rnn_backward(f.x, f.params, f.h0, f.c0, *given, f.rnn, None))


def ctc_loss(d: Drawer) -> Case:
    steps, batch, symbols = d.thin([d.pick(1, 6, 3, 14), d.draw(batches), d.pick(1, 2, 6)], _LONG)
    blank = d.pick(0, 0, symbols, 1)
    classes = st.sampled_from([each for each in range(symbols + 1) if each != blank])
    few = [d.draw(st.lists(classes, max_size=min(steps // 2 + 1, 8))) for _ in range(min(batch, 5))]
    stretch = steps // 20 + 1
    labels = [label * stretch for label in (few * batch)[:batch]]
    return d.case(
        ctc.ctc_loss(d.parameter((steps, batch, symbols + 1)), blank, d.draw(sometimes(3))),
        (Data.NORMAL, Data.INTEGERS, Data.NORMAL, Data.LARGE_MEAN),
        labels=[symbol for label in labels for symbol in label],
        label_lengths=[len(label) for label in labels],
        input_lengths=_lengths(d, steps, batch),
    )
