"""Cross-entropy over oneDNN's softmax."""

import numpy as np
import pytest

pytestmark = pytest.mark.backend("onednn")


@pytest.mark.parametrize(
    ("logits", "label", "loss"),
    [([0, 0], 1, np.log(2)), ([0, -200], 1, 200), ([0, 1], 2, np.nan), ([np.nan, 0], -100, 0)],
    ids=["usual", "vanishing probability", "stray label", "ignored"],
)
def test_the_loss_is_right(support, logits, label, loss):
    arguments = np.array([logits], "f4"), np.array([label])
    got = support.cross_entropy(*arguments, algorithm="onednn").loss.numpy()
    np.testing.assert_allclose(got, [loss], rtol=1e-6)


def test_a_row_of_nan_does_not_hide_one_that_needs_mending(support):
    x = np.zeros((64 * 3, 64), "f4")
    x[0, 5], x[1] = np.nan, np.nan
    assert np.isnan(support.softmax(x, algorithm="onednn").numpy()[:2]).all()
