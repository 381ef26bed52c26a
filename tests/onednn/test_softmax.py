"""Softmax in oneDNN."""

import numpy as np
import pytest

pytestmark = pytest.mark.backend("onednn")


def log_softmax(x):
    return x - np.log(np.exp(x.astype(np.float64)).sum(-1, keepdims=True))


@pytest.mark.parametrize("log", [False, True])
def test_usual_rows_run_in_onednn(support, log):
    x = np.zeros((2, 5, 100), np.float32)
    assert support.plan(support.problem("softmax", x, log=log)).algorithm == "onednn"


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_spoils_its_whole_row_and_no_other(support, log, bad):
    x = np.zeros((72, 70), np.float32)
    np.fill_diagonal(x, bad)
    x[70, :30] = -np.inf
    y = support.softmax(x, log=log, algorithm="onednn").numpy()
    assert np.isnan(y[:70]).all()
    wanted = log_softmax(x[70:])
    np.testing.assert_allclose(y[70:], wanted if log else np.exp(wanted), rtol=1e-5)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_smallest_normal_probabilities_are_kept(support, in_place):
    x = support.device.to_device(np.array([0, -87.2, -np.inf], np.float32))
    y = support.softmax(x, out=x if in_place else None, algorithm="onednn")
    np.testing.assert_allclose(y.numpy(), [1, np.exp(-87.2), 0], rtol=1e-4)


def test_the_log_of_a_short_row_is_accurate(support):
    x = np.array([[0, -2, -3.5], [0, -3, -4]], np.float32)
    y = support.softmax(x, log=True).numpy()
    np.testing.assert_allclose(y, log_softmax(x), rtol=0, atol=1e-6)


def test_the_gradient_of_a_log_keeps_nan(support):
    y = np.array([np.nan, -np.inf, 0], np.float32)
    dx = support.softmax_backward(y, np.ones_like(y), log=True).numpy()
    np.testing.assert_allclose(dx, [np.nan, 1, -2])
