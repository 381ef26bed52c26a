"""Subtraction, division, numbers as operands, and the gradients of elementwise arithmetic."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnbackend as dnn
from tests.frameworks import NO_TORCH
from tests.helpers import get, put, randn, spec


def test_a_number_may_stand_on_either_side(support):
    x = put(support, [1, -2, 4])
    assert get(support.elementwise("subtract", 1, x)).tolist() == [0, 3, -3]
    assert get(support.elementwise("divide", x, np.float32(4), b_scale=0.5)).tolist() == [
        0.5,
        -1,
        2,
    ]
    assert get(support.elementwise("divide", ml_dtypes.bfloat16(2), x)).tolist() == [2, -1, 0.5]
    assert get(support.elementwise("max", x, -math.inf, a_scale=2)).tolist() == [2, -4, 8]
    support.elementwise("multiply", x, 3, out=x)
    assert get(x).tolist() == [3, -6, 12]


def test_a_number_is_not_rounded_to_16_bits(support):
    x = put(support, [2**-4], dtype="float16")
    assert get(support.elementwise("multiply", x, 2**17)).tolist() == [2**13]


def test_a_new_number_needs_no_plan_and_can_be_captured(support):
    x = put(support, [1, 2])
    support.elementwise("add", x, 1)
    with support.device.capture() as graph:  # which refuses planning, and copies from the host
        y = support.elementwise("add", support.elementwise("add", x, 10), 0.5)
    graph.replay()
    assert get(y).tolist() == [11.5, 12.5]


def test_a_plan_takes_the_number_as_a_launch_value(reference):
    plan = reference.plan(reference.problem("elementwise", "subtract", 5, spec(2)))
    x = np.float32([1, 2])
    assert (get(plan(x)).tolist(), get(plan(x, number=0)).tolist()) == ([4, 3], [-1, -2])


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (1, 2.0, "a and b are both numbers"),
        (np.ones(2), True, "b must be a real number"),
        (np.complex64(1), np.ones(2), "a must be a real number"),
        (10**400, np.ones(2), "a is too large"),
        (None, 1, "a must be a tensor"),
        (np.ones(2), None, "b must be a tensor"),
        (np.ones(2, np.int64), 1, "a must have type"),
    ],
)
def test_a_bad_operand_is_named(reference, a, b, message):
    with pytest.raises(dnn.InvalidArgumentError, match=message):
        reference.elementwise("add", a, b)
    with pytest.raises(dnn.InvalidArgumentError, match=message):
        reference.elementwise_backward("add", a, b, np.ones(2))


def test_the_gradient_must_have_the_results_shape(reference):
    with pytest.raises(dnn.InvalidArgumentError, match=r"dy must have shape \(2, 3\)"):
        reference.elementwise_backward("add", np.ones((2, 1)), np.ones(3), np.ones(3))


def test_ties_share_the_gradient_and_a_number_has_none(support):
    a, dy = put(support, [1, 2, 3, math.nan]), put(support, [8, 8, 8, 8])
    da, db = support.elementwise_backward("max", a, put(support, [2]), dy)
    assert (get(da).tolist(), get(db).tolist()) == ([0, 4, 8, 8], [20])
    da, db = support.elementwise_backward("min", 2, a, dy)
    assert (da, get(db).tolist()) == (None, [8, 4, 0, 8])


def test_an_operand_that_is_broadcast_over_nothing_gets_zeros(support):
    empty = put(support, 0, (0, 3))
    gradients = support.elementwise_backward("multiply", empty, put(support, 1, (3,)), empty)
    assert_array_equal(get(gradients.db), np.zeros(3))


@pytest.mark.parametrize("operation", list(dnn.ElementwiseOperation))
def test_arithmetic_agrees_with_pytorch(reference, operation):
    torch = pytest.importorskip("torch", reason=NO_TORCH)
    a, b = np.round(2 * randn(4, 1, 5)).astype(float), np.round(randn(3, 5, seed=1)).astype(float)
    a[0, 0, :2], dy = (math.nan, math.inf), randn(4, 3, 5, seed=2).astype(float)
    theirs = [torch.tensor(each, requires_grad=True) for each in (a, b)]
    function = getattr(torch, {"min": "minimum", "max": "maximum"}.get(operation, operation))
    y = function(0.5 * theirs[0], -2 * theirs[1])
    y.backward(torch.tensor(dy))
    scales = {"a_scale": 0.5, "b_scale": -2}
    assert_allclose(get(reference.elementwise(operation, a, b, **scales)), y.detach())
    gradients = reference.elementwise_backward(operation, a, b, dy, **scales)
    for ours, leaf in zip(gradients, theirs, strict=True):
        assert_allclose(get(ours), leaf.grad)
