"""Attention from oneDNN's products and softmax."""

import ml_dtypes
import numpy as np
import pytest

pytestmark = pytest.mark.backend("onednn")


def projections(length, heads=4, key_heads=4):
    """Views of one tensor, as a transformer has them."""
    qkv = np.random.default_rng(0).standard_normal((2, length, 3, heads, 17), np.float32)
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    return q, k[:, :key_heads], v[:, :key_heads]


def test_a_usual_layer_runs_in_onednn(support):
    q, k, v = projections(50)
    assert support.plan(support.problem("attention", q, k, v)).algorithm == "onednn"
    backward = support.problem("attention_backward", q, k, v, q, q, reserve=q[..., 0])
    assert support.plan(backward).algorithm == "query_blocks"


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask_shape", [(2, 1, 1, 300), (4, 300, 300), (300, 1)])
def test_blocks_join_up_and_a_query_without_keys_gives_zeros(support, causal, mask_shape):
    mask = np.random.default_rng(1).random(mask_shape) < 0.7
    mask[0] = False
    got, wanted = (
        support.attention_training(*projections(300, 4, 2), mask=mask, causal=causal, algorithm=a)
        for a in ("onednn", "numpy")
    )
    np.testing.assert_allclose(got.y.numpy(), wanted.y.numpy(), atol=1e-5, equal_nan=False)
    np.testing.assert_allclose(got.reserve.numpy(), wanted.reserve.numpy(), atol=1e-5)


def test_a_query_without_keys_spoils_no_other_in_bfloat16(support):
    q = np.ones((1, 1, 33, 16), ml_dtypes.bfloat16)
    mask = (np.arange(33) % 2 == 0)[:, None]
    y = support.attention(q, q, q, mask=mask, algorithm="onednn").numpy().astype(np.float32)
    np.testing.assert_allclose(y, np.broadcast_to(mask, y.shape), atol=0.01)


def test_scratch_grows_with_the_length_and_not_its_square(support):
    def scratch(length):
        q = np.zeros((1, 1, length, 8), np.float32)
        return next(iter(support.runners(support.problem("attention", q, q, q)))).scratch_bytes

    assert scratch(4096) < 5 * scratch(1024)


@pytest.mark.parametrize("mask", [None, np.array([True, True, False])])
def test_a_query_whose_scores_are_all_minus_infinity_gives_zeros(support, mask):
    k = np.ones((1, 1, 3, 4), np.float32)
    q = k.copy()
    q[0, 0, 1, 0] = -np.inf
    y = support.attention(q, k, k, mask=mask, algorithm="onednn").numpy()
    np.testing.assert_allclose(y[0, 0], [[1] * 4, [0] * 4, [1] * 4], rtol=1e-6)
