"""The paths of MIOpen's RNN that the drawn problems are too small for, and its limits."""

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.binding import live_objects
from dnnbackend.ops.rnn import rnn_backward
from tests.helpers import put
from tests.rocm.helpers import right_runners, spec

pytestmark = pytest.mark.backend("rocm")


def forward(support, rnn, steps, batch, dtype="float32", **options):
    x, params = (
        spec(steps, batch, rnn.input_size, dtype=dtype),
        spec(rnn.parameter_count, dtype=dtype),
    )
    return support.problem("rnn_forward", x, params, rnn, **options)


def passes(support, rnn, steps, batch):
    """All three, with every state."""
    plain = forward(support, rnn, steps, batch)
    y, h, c = plain.y, plain.h, plain.c
    return [
        *(forward(support, rnn, steps, batch, h0=h, c0=c, training=on) for on in (False, True)),
        rnn_backward(plain.x, plain.params, h, c, y, y, h, c, rnn, None),
    ]


def test_a_long_deep_lstm_which_miopen_spreads_over_its_own_streams(support):
    for problem in passes(support, dnn.RnnDescriptor("lstm", 3, 3, num_layers=2), 33, 3):
        assert "miopen" in right_runners(support, problem, lengths=[33, 5, 32])


@pytest.mark.parametrize("cell", ["tanh", "lstm", "gru"])
def test_the_recurrent_bias_counts_without_an_initial_state(support, cell):
    assert "miopen" in right_runners(support, forward(support, dnn.RnnDescriptor(cell, 3, 3), 1, 4))


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_batch_with_too_many_rows_runs_in_slices(support, monkeypatch, dropout):
    monkeypatch.setattr("dnnbackend.rocm.rnn._MAX_ROWS", 6)
    rnn = dnn.RnnDescriptor("lstm", 3, 3, num_layers=2, bidirectional=True, dropout=dropout)
    values = {"lengths": [2, 3, 0, 0, 0, 1, 3], "dropout_state": support.dropout_state(1)}
    with support.with_config() as unplanned:
        for problem in passes(unplanned, rnn, 3, 7):
            assert "miopen" in right_runners(unplanned, problem, **values)


def test_new_lengths_share_the_plan_and_the_descriptors(support):
    rnn = dnn.RnnDescriptor("gru", 3, 3)
    plan = support.plan(forward(support, rnn, 3, 3))
    x, params = (
        support.device.to_device(numpy.ones(s.shape, s.dtype)) for s in plan.problem.inputs
    )
    first = plan(x, params, lengths=[3, 2, 1]).y.numpy()
    before = live_objects["miopenTensorDescriptor"]
    second = plan(x, params, lengths=[1, 0, 3]).y.numpy()
    assert live_objects["miopenTensorDescriptor"] <= before
    assert second[:, [2, 0]] == pytest.approx(first[:, [0, 2]])


@pytest.mark.parametrize(
    ("rnn", "steps", "dtype", "reason"),
    [
        (dnn.RnnDescriptor("lstm", 2, 4, projection_size=2), 2, "float32", "projection"),
        (dnn.RnnDescriptor("lstm", 2, 4), 2, "float64", "float64"),
        (dnn.RnnDescriptor("lstm", 2, 1024, 4, True), 600, "float32", "32 bits"),
        (dnn.RnnDescriptor("tanh", 1, 1), 2**16 + 1, "float32", "65,536 steps"),
    ],
)
def test_what_miopen_cannot_do_is_refused(support, rnn, steps, dtype, reason):
    with pytest.raises(dnn.UnsupportedError, match=reason):
        support.plan(forward(support, rnn, steps, 100, dtype))


def test_the_trial_run_of_a_grus_backward_pass_has_room_for_every_operand(support):
    """With one step and three layers, the states are the largest of them."""
    for problem in passes(support, dnn.RnnDescriptor("gru", 2, 2, 3), 1, 4):
        assert "miopen" in right_runners(support, problem)
    rnn = dnn.RnnDescriptor("gru", 2, 2, 3)
    x, params = put(support, 0.1, (1, 4, 2)), put(support, 0.1, (rnn.parameter_count,))
    result = support.rnn_forward(x, params, rnn, training=True)
    assert numpy.isfinite(support.rnn_backward(x, params, rnn, result, result.y).dx.numpy()).all()


@pytest.mark.parametrize("cell", ["tanh", "relu", "lstm", "gru"])
@pytest.mark.parametrize("infinity", [numpy.inf, -numpy.inf])
def test_a_cell_that_turns_infinity_into_nan_says_so(support, reference, cell, infinity):
    rnn = dnn.RnnDescriptor(cell, 2, 2)

    def output(backend):
        x, params = (
            put(backend, [[[infinity, 1]], [[1, 1]]]),
            put(backend, 0.5, (rnn.parameter_count,)),
        )
        return backend.rnn_forward(x, params, rnn).y.numpy()

    with support.with_config(allow_deviations=False) as strict:
        if cell in ("tanh", "lstm"):
            assert output(strict) == pytest.approx(output(reference), abs=1e-6)
        else:
            with pytest.raises(dnn.UnsupportedError, match=r"deviates \(non_finite\)"):
                output(strict)
