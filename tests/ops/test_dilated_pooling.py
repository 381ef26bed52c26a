"""Pooling with gaps between a window's elements."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnbackend as dnn
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check
from dnnbackend.driver import format_command
from tests.compatibility.released import Released
from tests.frameworks import NO_TORCH
from tests.helpers import get, put, randn, spec


@pytest.mark.parametrize(
    ("mode", "y", "dx"),
    [
        ("max", [6, 12, 6, 12], [0, 12, 12, 0]),
        ("average", [6, 8, 4, 12], [3, 9, 9, 3]),
        ("average_inclusive", [3, 8, 4, 6], [3, 6, 6, 3]),
    ],
)
def test_each_mode_by_hand(support, mode, y, dx):
    pooling = dnn.PoolingDescriptor(mode, 2, stride=1, padding="same", dilation=2)
    x, dy = put(support, [[[4, 6, 12, 2]]]), put(support, 6, (1, 1, 4))
    pooled = support.pool(x, pooling)
    assert get(pooled).ravel().tolist() == y
    assert get(support.pool_backward(x, pooled, dy, pooling)).ravel().tolist() == dx


@pytest.mark.parametrize(
    ("mode", "padding"), [("max", 5), ("average", 5), ("average_inclusive", 5), ("average", 0)]
)
def test_a_window_too_large_to_unroll(support, mode, padding):
    pooling = dnn.PoolingDescriptor(mode, 6, (3, 2), padding, bool(padding), dilation=(2, 3))
    x = spec(1, 2, 15, 18)
    y = x.like(pooling.output_shape(x.shape))
    assert check(support, Case(support.problem("pool_training", x, pooling)))
    assert check(support, Case(support.problem("pool_backward", x, y, y, pooling)))


def test_every_small_geometry_agrees_with_pytorch(reference):
    """PyTorch gives -inf for a window of only padding, which we refuse."""
    torch = pytest.importorskip("torch", reason=NO_TORCH)
    outcomes, older = set(), Released()
    for size, window, stride, dilation, ceil_mode in itertools.product(
        (2, 7, 8), (2, 3), (1, 2, 3), (2, 3), (False, True)
    ):
        x = np.round(randn(1, 2, size, 1)).astype(float)
        geometry = (window, 1), (stride, 1), (1, 0)
        pooling = dnn.PoolingDescriptor("max", *geometry, ceil_mode, (dilation, 1))
        leaf = torch.tensor(x, requires_grad=True)
        try:
            y = torch.nn.functional.max_pool2d(leaf, *geometry, (dilation, 1), ceil_mode)
            outcome = "only padding" if y.isinf().any() else "valid"
        except RuntimeError:
            outcome = "is larger than x"
        outcomes.add(outcome)
        if outcome != "valid":
            with pytest.raises(dnn.InvalidArgumentError, match=outcome):
                reference.pool(x, pooling)
            continue
        y.backward(y.detach())
        for support in reference, older:
            ours = support.pool(data := support.device.to_device(x), pooling)
            assert_allclose(get(ours), y.detach())
            assert_allclose(get(support.pool_backward(data, ours, ours, pooling)), leaf.grad)
    assert len(outcomes) == 3


def test_a_dilation_that_changes_nothing_is_no_feature(reference):
    plain, idle = (dnn.PoolingDescriptor("max", (2, 1), dilation=each) for each in (1, (1, 5)))
    problem = reference.problem("pool", spec(1, 1, 4, 4), idle)
    assert problem == reference.problem("pool", spec(1, 1, 4, 4), plain)
    assert problem.features == {"stride"}


def test_a_reserve_from_another_dilation_is_refused(reference):
    near, far = (dnn.PoolingDescriptor("max", 2, 8, dilation=each) for each in (1, 3))
    y, reserve = reference.pool_training(x := put(reference, 1, (1, 1, 4)), near)
    with pytest.raises(dnn.InvalidArgumentError, match="another forward pass"):
        reference.pool_backward(x, y, y, far, reserve=reserve)


def test_dilation_is_checked_and_pickled_but_has_no_command(reference):
    with pytest.raises(dnn.InvalidArgumentError, match="dilation must be at least 1"):
        dnn.PoolingDescriptor("max", 2, dilation=0)
    problem = reference.problem(
        "pool", spec(1, 1, 4, 4), dnn.PoolingDescriptor("max", 2, dilation=2)
    )
    assert pickle.loads(pickle.dumps(problem)) == problem
    with pytest.raises(dnn.UnsupportedError, match="no dilated pooling"):
        format_command(problem)
