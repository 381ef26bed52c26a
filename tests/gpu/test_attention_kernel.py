"""Each path of our fused attention, and its rank beside the lowering."""

import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from tests.helpers import spec

pytestmark = pytest.mark.backend("rocm", "cuda")


@pytest.fixture
def ours(support):
    return support.with_config(denied_algorithms=["eng*", "as_*", "packed_copies"])


@pytest.fixture
def fused(ours):
    denied = [*ours.config.denied_algorithms, "query_blocks"]
    return ours.with_config(denied_algorithms=denied)


def both_directions(support, q, k, v, **keywords):
    forward = support.problem("attention_training", q, k, v, **keywords)
    y, reserve = forward.outputs
    return forward, support.problem(
        "attention_backward", q, k, v, y, y, reserve=reserve, **keywords
    )


@pytest.mark.parametrize(
    ("dtype", "length", "keys", "features", "values", "mask", "causal"),
    [
        ("float32", 70, 131, 64, 64, None, False),  # whole tiles, which hide nothing
        ("float32", 131, 70, 16, 16, "bool", True),
        ("float32", 33, 150, 8, 8, "float32", True),  # keys that no query sees
        ("float16", 40, 70, 72, 132, "float16", False),  # features in several tiles
        ("bfloat16", 3, 5, 19, 5, "float32", True),  # few rows, and no vectors
        ("float64", 40, 40, 68, 8, "float64", True),
    ],
)
def test_both_directions(fused, dtype, length, keys, features, values, mask, causal):
    q = spec(1, 6, length, features, dtype=dtype)
    k, v = (spec(1, 2, keys, n, dtype=dtype) for n in (features, values))
    mask = mask and spec(6, length, keys, dtype=mask)
    for problem in both_directions(fused, q, k, v, mask=mask, causal=causal):
        assert "kernel" in check(fused, Case(problem))


@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize(("data", "seed"), [(Data.NORMAL, 0), (Data.WIDE, 1), (Data.NON_FINITE, 2)])
def test_blocks_share_the_keys_of_a_few_queries(fused, length, data, seed):
    q, k = spec(2, 4, length, 16), spec(2, 2, 530, 16)
    problem = fused.problem("attention_training", q, k, k, mask=spec(2, 4, 1, 530))
    assert fused.plan(problem).scratch_bytes
    assert "kernel" in check(fused, Case(problem, data=data, seed=seed))


def test_a_block_takes_several_tasks_when_the_grid_is_full(fused, monkeypatch):
    monkeypatch.setattr("dnnbackend.gpu.kernels.source._MAX_BLOCKS", 2)
    x = spec(3, 1, 67, 8)
    for problem in both_directions(fused, x, x, x, causal=True):
        assert "kernel" in check(fused, Case(problem))


def test_indices_of_64_bits(fused, monkeypatch):
    monkeypatch.setattr("dnnbackend.gpu.kernels.source.INDEX_LIMIT", 0)
    q, k = spec(2, 3, 4, 8), spec(2, 1, 9, 8)
    for problem in both_directions(fused, q, k, k, causal=True):
        assert "kernel" in check(fused, Case(problem))


@pytest.mark.parametrize("length", [3, 512, 5120])
@pytest.mark.parametrize(("features", "first"), [(128, "kernel"), (260, "query_blocks")])
def test_the_choice_does_not_change_with_the_length(ours, length, features, first):
    """A change of algorithm would make the memory leap."""
    problems = both_directions(ours, *[dnn.TensorSpec((2, 4, length, features), "float16")] * 3)
    assert [ours.runners(problem)[0].name for problem in problems] == [first, first]


def test_what_the_kernel_leaves_to_lowerings(ours):
    x = spec(1, 2, 5, 8)
    without_reserve = ours.problem("attention_backward", x, x, x, x, x)
    assert [step.algorithm for step in ours.plan(without_reserve).steps] == ["kernel", "kernel"]
    keywords = {"mask": spec(5, 5), "reserve": spec(1, 2, 5), "mask_gradient": True}
    learnt = ours.problem("attention_backward", x, x, x, x, x, **keywords)
    assert next(iter(check(ours, Case(learnt)))) == "query_blocks"
