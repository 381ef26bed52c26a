"""Batch, layer and group norm, and LRN."""

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check

pytestmark = pytest.mark.backend("onednn")
either_layout = pytest.mark.parametrize("layout", list(dnn.Layout))

VECTOR = dnn.TensorSpec((40,), "float32")
NORM = dnn.BatchNorm(VECTOR, VECTOR, VECTOR, VECTOR)


def image(shape, layout="channels_last"):
    return dnn.TensorSpec.packed(shape, "float32", layout)


def check_served(support, *arguments, data=Data.NORMAL, **settings):
    problem = support.problem(*arguments, **settings)
    assert support.plan(problem).algorithm == "onednn"
    check(support, Case(problem, data=data))


@either_layout
def test_batch_norm(support, layout):
    x = image((2, 40, 5, 7), layout)
    check_served(support, "batch_norm_inference", x, NORM, side_input=x, activation="silu")
    check_served(support, "batch_norm_training", x, NORM, data=Data.LARGE_MEAN)
    check_served(support, "batch_norm_backward", x, x, NORM, VECTOR, VECTOR, activation="relu")


def test_relu_keeps_nan_and_infinities_in_a_slice_of_channels(support):
    x = dnn.TensorSpec((2, 40, 3, 3), "float32", (576, 1, 192, 64))
    check_served(support, "batch_norm_inference", x, NORM, activation="relu", data=Data.NON_FINITE)


@either_layout
def test_a_variance_of_zero_gives_infinities(support, layout):
    x = support.device.to_device(np.float32([[[0, 2], [2, 0]]]), layout=layout)
    one, zero = np.ones(2, np.float32), np.zeros(2, np.float32)
    y = support.batch_norm_inference(x, dnn.BatchNorm(one, zero, one, zero, epsilon=0))
    assert y.numpy().tolist() == [[[-np.inf, np.inf], [np.inf, -np.inf]]]


@either_layout
def test_a_long_sum_keeps_its_digits(support, layout):
    x = support.device.to_device(np.full((1, 2, 150_000), 0.1, np.float32), layout=layout)
    np.testing.assert_allclose(support.group_norm_training(x, 2).saved_mean.numpy(), 0.1, 2e-4)


@either_layout
@pytest.mark.parametrize("groups", [4, 40])
def test_group_norm(support, layout, groups):
    x = image((2, 40, 530), layout)
    check_served(support, "group_norm", x, groups, VECTOR, VECTOR, data=Data.LARGE_MEAN)
    check_served(support, "group_norm_backward", x, x, groups, VECTOR, None, activation="silu")


def test_group_norm_of_single_positions(support):
    check_served(support, "group_norm", image((7, 40, 1)), 4, VECTOR, VECTOR)


def test_layer_norm(support):
    x, saved = dnn.TensorSpec((7, 40), "float32"), dnn.TensorSpec((7,), "float32")
    check_served(support, "layer_norm_training", x, VECTOR, VECTOR, data=Data.LARGE_MEAN)
    check_served(support, "layer_norm", x, VECTOR, rms=True, data=Data.NON_FINITE)
    check_served(support, "layer_norm_backward", x, x, VECTOR, VECTOR, saved, saved)


def test_layer_norm_of_rows_that_are_no_matrix(support):
    x, apart = image((2, 3, 5, 40), "channels_first"), image((2, 3, 5, 40))
    check_served(support, "layer_norm", apart, VECTOR, VECTOR, out=x)
    for problem in (
        support.problem("layer_norm", x, VECTOR, VECTOR, out=apart),
        support.problem("layer_norm_backward", x, x, VECTOR, VECTOR).with_outputs({"dx": apart}),
    ):
        assert check(support, Case(problem))


@either_layout
def test_lrn(support, layout):
    check_served(support, "lrn", image((2, 32, 3, 5), layout), dnn.LrnDescriptor(5, alpha=1))


@pytest.mark.parametrize(("size", "positions"), [(1, 3), (4, 3), (7, 3), (15, 3), (5, 1)])
def test_lrn_that_onednn_gets_wrong(support, size, positions):
    lrn = dnn.LrnDescriptor(size, alpha=1)
    x, with_a_tail = image((2, 64, 1, positions)), image((2, 40, 1, positions))
    check(support, Case(support.problem("lrn", x, lrn)))
    check(support, Case(support.problem("lrn_backward", *[with_a_tail] * 3, lrn)))
