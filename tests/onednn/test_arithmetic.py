"""Elementwise arithmetic, and copies between layouts."""

import numpy as np
import pytest

pytestmark = pytest.mark.backend("onednn")


def random(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, "f4")


@pytest.mark.parametrize("shape", [(2, 17, 5, 3), (17, 1, 1), (3,), ()])
def test_a_difference_may_overwrite_its_second_operand(support, shape):
    a, b = random(*shape), 2 + random(2, 17, 5, 3)
    y = support.device.to_device(b, layout="channels_last")
    support.elementwise("subtract", a, y, out=y)
    np.testing.assert_array_equal(y.numpy(), a - b)


@pytest.mark.parametrize("operation", ["min", "max"])
def test_an_extreme_keeps_nan(support, operation):
    a, b = np.float32([np.nan, 1] * 20), np.float32([1, np.nan] * 20)
    assert np.isnan(support.elementwise(operation, a, b).numpy()).all()
    assert np.isnan(support.reduce(operation, a, 0).numpy())


def test_a_copy_takes_any_order_of_eight_axes(support):
    x = random(2, 3, 1, 4, 2, 5, 2, 9)[..., 1:].transpose(7, 2, 0, 5, 1, 6, 4, 3)
    np.testing.assert_array_equal(support.transform(x, algorithm="onednn").numpy(), x)
