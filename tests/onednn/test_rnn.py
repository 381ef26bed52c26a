"""Recurrent networks in oneDNN."""

import numpy as np
import pytest

import dnnbackend as dnn

pytestmark = pytest.mark.backend("onednn")


def both_passes(support, algorithm, rnn, *, lengths=None, first=1.0):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5, 3, rnn.input_size), np.float32)
    x[0, 0, 0] = first
    params = rng.standard_normal(rnn.parameter_count, np.float32) / 8
    forward = support.rnn_forward(
        x, params, rnn, lengths=lengths, training=True, algorithm=algorithm
    )
    dy = np.broadcast_to(np.float32(1), forward.y.shape)  # as the gradient of a sum is
    gradients = support.rnn_backward(x, params, rnn, forward, dy)
    return [each.numpy() for each in (*forward[:3], *gradients) if each is not None]


def assert_right(support, rnn, **given):
    results = (both_passes(support, name, rnn, **given) for name in ("onednn", "direct"))
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_a_usual_layer_runs_in_onednn(support):
    rnn = dnn.RnnDescriptor("lstm", 32, 64)
    x, params = np.zeros((9, 2, 32), np.float32), np.zeros(rnn.parameter_count, np.float32)
    assert support.plan(support.problem("rnn_forward", x, params, rnn)).algorithm == "onednn"


@pytest.mark.parametrize("lengths", [None, [2, 5, 0]])
@pytest.mark.parametrize("cell", ["relu", "tanh", "lstm", "gru"])
def test_full_and_ragged_batches_are_right(support, cell, lengths):
    rnn = dnn.RnnDescriptor(cell, 17, 40, num_layers=2, bidirectional=True)
    assert_right(support, rnn, lengths=lengths)


def test_relu_keeps_nan(support):
    assert_right(support, dnn.RnnDescriptor("relu", 17, 40), first=np.nan)
