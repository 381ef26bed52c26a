"""Cases for RNN and CTC."""

import attrs
from hypothesis import strategies as st

from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.strategies.common import Placer, batches, floats, sometimes
from dnnbackend.ops import ctc, rnn
from dnnbackend.ops.dropout import DropoutState
from dnnbackend.ops.rnn_descriptor import RnnCell, RnnDescriptor
from dnnbackend.runtime.dtypes import HALVES
from dnnbackend.runtime.spec import TensorSpec


@st.composite
def rnn_descriptors(draw: st.DrawFn) -> RnnDescriptor:
    cell = draw(st.sampled_from([RnnCell.LSTM, RnnCell.LSTM, *RnnCell]))
    hidden, skip_input = draw(st.sampled_from([3, 8, 1, 5])), draw(sometimes(5))
    projects = cell == RnnCell.LSTM and hidden > 1 and draw(sometimes(4))
    return RnnDescriptor(
        cell,
        input_size=hidden if skip_input else draw(st.sampled_from([2, 8, 1, 7])),
        hidden_size=hidden,
        num_layers=draw(st.sampled_from([1, 2, 2, 3])),
        bidirectional=draw(st.booleans()),
        bias=not draw(sometimes(4)),
        skip_input=skip_input,
        projection_size=draw(st.integers(1, hidden - 1)) if projects else 0,
        dropout=0.5 if draw(sometimes(4)) else 0.0,
    )


@st.composite
def rnns(draw: st.DrawFn, backward: bool) -> Case:
    descriptor, dtype, place = draw(rnn_descriptors()), draw(floats), Placer(draw)
    steps, batch = draw(st.sampled_from([3, 1, 2, 5])), draw(batches)
    x = place.parameter((steps, batch, descriptor.input_size), dtype)
    params = place.parameter((descriptor.parameter_count,), dtype)
    plain = rnn.rnn_forward(x, params, None, None, descriptor, False)

    def maybe(spec: TensorSpec | None) -> TensorSpec | None:
        return place.parameter(spec.shape, dtype) if spec and not draw(sometimes(3)) else None

    given = x, params, maybe(plain.h), maybe(plain.c)
    if backward:
        y, dy = (place.parameter(plain.y.shape, dtype) for _ in range(2))
        problem = rnn.rnn_backward(*given, y, dy, maybe(plain.h), maybe(plain.c), descriptor, None)
    else:
        problem = rnn.rnn_forward(*given, descriptor, draw(st.booleans()))
    lengths = [draw(st.integers(0, steps)) for _ in range(batch)] if draw(st.booleans()) else None
    case = place.case(
        problem, True, lengths=lengths, dropout_state=DropoutState(draw(st.integers(0, 9)))
    )
    # Rounding a 16-bit state can flip a ReLU's slope; on small integers nothing is rounded.
    exact = descriptor.cell == RnnCell.RELU and (dtype in HALVES or case.data == Data.INTEGERS)
    return attrs.evolve(case, data=Data.INTEGERS if exact else Data.NORMAL)


@st.composite
def ctc_cases(draw: st.DrawFn) -> Case:
    steps, batch = draw(st.sampled_from([6, 1, 3, 14])), draw(batches)
    classes, place = draw(st.sampled_from([3, 2, 7])), Placer(draw)
    blank = draw(st.sampled_from([0, 0, classes - 1, 1]))
    symbols = st.sampled_from([c for c in range(classes) if c != blank])
    labels = [draw(st.lists(symbols, max_size=steps // 2 + 1)) for _ in range(batch)]
    logits = place.parameter((steps, batch, classes), draw(floats))
    return place.case(
        ctc.ctc_loss(logits, blank, draw(sometimes(3))),
        True,
        labels=[symbol for label in labels for symbol in label],
        label_lengths=[len(label) for label in labels],
        input_lengths=[steps - draw(st.integers(0, steps) | st.just(0)) for _ in labels],
    )
