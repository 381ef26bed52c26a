"""Worked answers of the fully connected layer, and its errors."""

import numpy as np
import pytest

import dnnbackend as dnn
from tests.helpers import get, put


def test_the_steps_come_in_the_stated_order(support):
    x, w = put(support, [[1, 2]]), put(support, [[3, 4], [-5, -6]])
    bias, side = put(support, [1, 2]), put(support, [[-2, 3]])
    y, reserve = support.linear_training(x, w, bias=bias, side_input=side, activation="relu")
    assert (get(y).tolist(), get(reserve).tolist()) == ([[10, 0]], [[10, -12]])
    gradients = support.linear_backward(
        x, w, put(support, [[2, 7]]), bias=bias, side_input=side, activation="relu"
    )
    assert [get(each).tolist() for each in gradients] == [
        [[6, 8]],
        [[2, 4], [0, 0]],
        [2, 0],
        [[2, 0]],
    ]


def test_without_input_features_there_is_still_the_bias(support):
    x, w = support.device.empty((3, 0), "float32"), support.device.empty((2, 0), "float32")
    assert get(support.linear(x, w, bias=put(support, [1, 2]))).tolist() == [[1, 2]] * 3


@pytest.mark.parametrize(
    ("x", "w", "bias", "y"),
    [([256, 256], [256, 1], -60000, 5792), ([64, 1], [64, 1.5], -4096, 1.5)],
)
def test_the_lowering_adds_the_bias_before_it_rounds(support, x, w, bias, y):
    x, w, bias = (support.device.to_device(np.float16([each])) for each in (x, w, bias))
    assert support.linear(x, w, bias=bias, algorithm="unfused").numpy().item() == y


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": (4, 2)}, r"x must be \(..., in\) and w \(out, in\)"),
        ({"x": ()}, "x must be"),
        ({"bias": (3,)}, r"bias must have shape \(4,\)"),
        ({"side_input": (4,)}, r"side_input must have shape \(5, 4\)"),
    ],
)
def test_a_bad_shape_is_named(reference, changes, message):
    shapes = {"x": (5, 3), "w": (4, 3), **changes}
    with pytest.raises(dnn.InvalidArgumentError, match=message):
        reference.linear(**{name: np.ones(shape, np.float32) for name, shape in shapes.items()})
