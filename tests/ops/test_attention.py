"""Attention's rules as worked answers, for each runner of each backend; and its bad input."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnbackend as dnn
from tests.helpers import get, put, randn, spec

LOWEST = np.finfo(np.float32).min


def check(support, expected, q, k, v, mask=None, **keywords):
    """One sample, with lists of `(heads, T)` and so one feature. Every runner must agree."""
    q, k, v = (put(support, np.array(each)[None, :, :, None]) for each in (q, k, v))
    if mask is not None:
        keywords["mask"] = support.device.to_device(np.array(mask))
    runners = support.runners(support.problem("attention", q, k, v, **keywords))
    assert runners
    for runner in runners:
        y = support.attention(q, k, v, algorithm=runner.name, **keywords)
        assert_allclose(get(y)[0, :, :, 0], expected, 1e-5, err_msg=runner.name)


def test_weights_are_the_softmax_of_the_scaled_scores(support):
    check(support, [[7, 6]], [[np.log(3) / 2, 0]], [[0, 1]], [[4, 8]], scale=2)


def test_the_default_scale_comes_from_the_keys_features(support):
    q = put(support, np.log(3) / 2, (1, 1, 1, 4))
    k, v = put(support, [0] * 4 + [1] * 4, (1, 1, 2, 4)), put(support, [4, 8], (1, 1, 2, 1))
    assert_allclose(get(support.attention(q, k, v)), [[[[7]]]], 1e-5)


def test_neighbouring_query_heads_share_a_key_head(support):
    check(support, [[1], [1], [2], [2]], [[0]] * 4, [[0]] * 2, [[1], [2]])


def test_causal_is_aligned_at_the_top_left(support):
    check(support, [[2, 3]], [[0, 0]], [[0, 0, 0]], [[2, 4, 9]], causal=True)
    check(support, [[2, 3, 3]], [[0, 0, 0]], [[0, 0]], [[2, 4]], causal=True)


def test_a_bool_mask_keeps_and_combines_with_causal(support):
    zeros, mask = [[0, 0, 0]], [False, True, True]
    check(support, [[6, 6, 6]], zeros, zeros, [[2, 4, 8]], mask)
    check(support, [[0, 4, 6]], zeros, zeros, [[2, 4, 8]], mask, causal=True)


def test_a_float_mask_is_added_after_the_scale(support):
    mask = np.float32([[0, np.log(3)], [0, -np.inf], [-np.inf] * 2, [LOWEST, 0], [LOWEST] * 2])
    check(support, [[7, 4, 0, 8, 6]], [[1] * 5], [[1, 1]], [[4, 8]], mask, scale=0.25)


def test_huge_scores_do_not_overflow(support):
    check(support, [[8, 4]], [[1e15, -1e15]], [[1e15, 2e15]], [[4, 8]])


@pytest.mark.parametrize("keys", [0, 3])
@pytest.mark.parametrize("with_reserve", [True, False])
def test_a_query_with_no_key_gives_zeros_and_no_gradient(support, keys, with_reserve):
    q, k = put(support, 1, (1, 2, 2, 4)), put(support, 1, (1, 1, keys, 4))
    mask = put(support, -np.inf, (2, keys))
    y, reserve = support.attention_training(q, k, k, mask=mask)
    assert_array_equal(get(y), np.zeros(q.shape))
    assert_array_equal(get(reserve), np.full((1, 2, 2), -np.inf))
    reserve = reserve if with_reserve else None
    for learnt in False, True:
        gradients = support.attention_backward(
            q, k, k, y, q, mask=mask, reserve=reserve, mask_gradient=learnt
        )
        assert (gradients.dmask is not None) == learnt
        assert not any(get(each).any() for each in gradients[: 3 + learnt])


def test_gradients_are_summed_over_shared_heads_and_a_repeated_mask(support):
    q, dy = put(support, [0, 0], (1, 2, 1, 1)), put(support, [1, 3], (1, 2, 1, 1))
    k, v = put(support, [1, 2], (1, 1, 2, 1)), put(support, [4, 8], (1, 1, 2, 1))
    mask = put(support, [0, 0])
    y, reserve = support.attention_training(q, k, v, mask=mask)
    assert_allclose(get(reserve).ravel(), [np.log(2)] * 2, 1e-6)
    gradients = support.attention_backward(q, k, v, y, dy, mask=mask, mask_gradient=True)
    assert_allclose(
        [get(each).ravel() for each in gradients], [[1, 3], [0, 0], [2, 2], [-4, 4]], 1e-5
    )


Q, K = spec(2, 4, 5, 8), spec(2, 2, 7, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": spec(4, 5, 8)}, r"q must be \(N, heads, T, features\).* not \(4, 5, 8\)"),
        ({"k": spec(2, 0, 7, 8)}, "k must be .* at least one head"),
        ({"v": spec(2, 2, 7, 0)}, "v must be .* one feature"),
        ({"v": None}, "v must be a tensor"),
        ({"q": Q.like(dtype="int8")}, "q must have type"),
        ({"k": K.like(dtype="float16")}, "k must have type float32, not float16"),
        ({"k": spec(1, 2, 7, 8)}, r"k \(1, 2, 7, 8\) must have the batch and features of q"),
        ({"k": spec(2, 2, 7, 9)}, r"k \(2, 2, 7, 9\) must have the batch and features of q"),
        ({"k": spec(2, 3, 7, 8)}, "the 3 heads of k must divide the 4 of q"),
        ({"k": spec(2, 8, 7, 8)}, "the 8 heads of k must divide the 4 of q"),
        ({"v": spec(2, 4, 7, 8)}, "v .* must have the batch, heads and length of k"),
        ({"v": spec(2, 2, 6, 8)}, "v .* must have the batch, heads and length of k"),
        ({"mask": spec(7, 5)}, r"mask \(7, 5\) does not broadcast .* \(2, 4, 5, 7\)"),
        ({"mask": spec(2, 7)}, r"mask \(2, 7\) does not broadcast"),
        ({"mask": spec(2, 2, 5, 7)}, "mask .* does not broadcast"),
        ({"mask": spec(1, 2, 4, 5, 7)}, "mask .* does not broadcast"),
        ({"mask": spec(5, 7, dtype="int64")}, "mask must have type bool or float32, not int64"),
        ({"causal": "yes"}, "causal must be"),
        ({"scale": np.nan}, "scale must be"),
        ({"scale": "1"}, "scale must be"),
    ],
)
@pytest.mark.parametrize("operation", ["attention", "attention_training", "attention_backward"])
def test_bad_input(reference, operation, changes, message):
    given = {"q": Q, "k": K, "v": K} | ({"y": Q, "dy": Q} if "backward" in operation else {})
    with pytest.raises(dnn.InvalidArgumentError, match=message):
        reference.problem(operation, **given | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": K}, "y must have shape"),
        ({"dy": Q.like(dtype="float64")}, "dy must have type"),
        ({"reserve": spec(2, 4, 7)}, r"reserve must have shape \(2, 4, 5\)"),
        ({"reserve": spec(2, 4, 5, dtype="float16")}, "reserve must have type float32"),
        ({"mask_gradient": True}, "mask_gradient needs a float mask"),
        ({"mask_gradient": True, "mask": spec(7, dtype="bool")}, "needs a float mask"),
    ],
)
def test_bad_input_to_the_backward_pass(reference, changes, message):
    with pytest.raises(dnn.InvalidArgumentError, match=message):
        reference.problem("attention_backward", Q, K, K, **{"y": Q, "dy": Q} | changes)


@pytest.mark.parametrize("length", [10, 100, 1000])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("operation", ["attention", "attention_backward"])
def test_every_runners_scratch_grows_with_the_length(support, operation, dtype, length):
    def scratch(length):
        x, mask = spec(2, 4, length, 16, dtype=dtype), spec(2, 1, 1, length, dtype="bool")
        operands = [x] * (5 if "backward" in operation else 3)
        problem = support.problem(operation, *operands, mask=mask, causal=True)
        return {runner.name: runner.scratch_bytes for runner in support.runners(problem)}

    short, long = scratch(length), scratch(10 * length)
    assert "query_blocks" in long or "recomputed_log_sum" in long
    # onednn's block of scores first grows to fill the cores' caches, which is no leap.
    block = support.library.threads.usable() << 20 if support.name == "onednn" else 0
    assert all(long[n] <= 15 * short[n] + block for n in short.keys() & long), (short, long)


@pytest.mark.parametrize("operation", ["attention", "attention_backward"])
def test_the_references_peak_memory_grows_with_the_length(reference, operation):
    def peak(length):
        operands = [randn(1, 1, length, 16)] * (5 if "backward" in operation else 3)
        plan = reference.plan(reference.problem(operation, *operands, causal=True))
        tracemalloc.start()
        try:
            plan(*operands)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert 5 < peak(1600) / peak(160) < 12  # both have several whole blocks of queries
