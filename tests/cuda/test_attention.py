"""Fused attention: that the usual calls reach it, and the faults that are routed around."""

from types import SimpleNamespace

import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.conformance.deviations import algorithms
from dnnbackend.cuda.attention import _suits
from dnnbackend.cuda.tensor_cores.attention import choose_block
from dnnbackend.extend import describe
from tests.cuda.helpers import H100

pytestmark = pytest.mark.backend("cuda")

SLOW = "query_blocks", "as_float32"  # the suite checks these


def spec(*shape, dtype="float16", strides=None):
    return dnn.TensorSpec(shape, dtype, strides)


def problems(support, q, k, *, reserve=True, mask_gradient=False, **settings):
    y = spec(*q.shape, dtype=q.dtype)
    saved = spec(*q.shape[:3], dtype="float32") if reserve else None
    backward = {"reserve": saved, "mask_gradient": mask_gradient, **settings}
    return (
        support.problem("attention_training", q, k, k, **settings),
        support.problem("attention_backward", q, k, k, y, y, **backward),
    )


def uses_cudnn(support, problem):
    return any(name.startswith("eng") for name in algorithms(support.plan(problem)))


Q, K = spec(2, 4, 70, 64), spec(2, 4, 96, 64)
FUSED = {
    "plain": (Q, K, {}),
    "causal with shared heads": (Q, spec(2, 2, 37, 64), {"causal": True}),
    "heads inside each token": (spec(2, 4, 70, 64, strides=(17920, 64, 256, 1)), K, {}),
    "transposed keys": (Q, spec(2, 4, 96, 64, strides=(24576, 6144, 1, 96)), {}),
    "one query": (spec(2, 4, 1, 64), spec(2, 2, 300, 64), {}),
    "bfloat16": (spec(1, 2, 33, 40, dtype="bfloat16"), spec(1, 2, 77, 40, dtype="bfloat16"), {}),
    "no reserve": (Q, K, {"reserve": False}),
    "one row of mask": (Q, K, {"mask": spec(2, 1, 1, 96)}),
    "bool padding": (Q, K, {"mask": spec(2, 1, 1, 96, dtype="bool")}),
    "odd bool padding": (Q, spec(2, 4, 77, 64), {"mask": spec(2, 1, 1, 77, dtype="bool")}),
    "odd padding, one query": (spec(2, 4, 1, 64), spec(2, 4, 77, 64), {"mask": spec(2, 1, 1, 77)}),
    "broadcast mask": (Q, K, {"mask": spec(2, 4, 70, 96, strides=(96, 0, 0, 1))}),
    "float32 mask": (Q, K, {"mask": spec(70, 96, dtype="float32"), "causal": True}),
    "learnt bias": (
        spec(5, 3, 49, 32),
        spec(5, 3, 49, 32),
        {"mask": spec(3, 49, 49), "mask_gradient": True},
    ),
}
FAULTY = {
    "negative scale": {"scale": -0.25},
    "zero scale": {"scale": 0.0, "causal": True},
    "one mask value for all keys": {"mask": spec(2, 4, 1, 1)},
}


@pytest.mark.parametrize("call", FUSED)
def test_usual_calls_reach_the_fused_kernel_and_are_right(support, call):
    q, k, settings = FUSED[call]
    quick = support.with_config(denied_algorithms=SLOW)
    for problem in problems(support, q, k, **settings):
        assert uses_cudnn(support, problem) == (problem.kind == "backward" or q.shape[2] > 1)
        for seed in range(2):
            assert support.plan(problem).algorithm in check(quick, Case(problem, seed=seed))


def test_only_the_reserve_of_one_query_is_kept_from_cudnn():
    cudnn, device = SimpleNamespace(version=(9, 19)), SimpleNamespace(**H100)
    q, k, _ = FUSED["one query"]
    stated = (describe(name, q, k, k) for name in ("attention", "attention_training"))
    assert [_suits(SimpleNamespace(cudnn=cudnn, device=device), p) for p in stated] == [True, False]


@pytest.mark.parametrize("call", FAULTY)
def test_calls_that_cudnn_gets_wrong_run_elsewhere(support, call):
    for problem in problems(support, Q, K, **FAULTY[call]):
        assert not uses_cudnn(support, problem)
        assert check(support, Case(problem))


def heads_inside(*shape):
    _, heads, length, width = shape
    return spec(*shape, strides=(length * heads * width, width, heads * width, 1))


# The queries, keys and values; the settings; and how the warps share them.
SHORT = {
    "one stage": (*[heads_inside(1, 12, 197, 64)] * 3, {}, (2, 4)),
    "several stages": (spec(1, 2, 5, 128), spec(1, 1, 150, 128), spec(1, 1, 150, 24), {}, (1, 4)),
    "windows": (*[spec(40, 3, 49, 32)] * 3, {"mask": spec(3, 49, 49, dtype="float32")}, (4, 1)),
    "causal": (*[spec(9, 4, 135, 40, dtype="bfloat16")] * 3, {"causal": True}, (4, 1)),
    "hidden queries": (Q, K, K, {"mask": spec(2, 1, 70, 1, dtype="bool"), "scale": -0.25}, (1, 4)),
}


@pytest.mark.parametrize("call", SHORT)
def test_short_sequences_reach_our_kernel_and_are_right(support, call):
    *operands, settings, warps = SHORT[call]
    problem = support.problem("attention", *operands, **settings)
    block = choose_block(problem, processors=132)
    assert (block.query_warps, block.key_warps) == warps
    assert support.plan(problem).algorithm == "short_attention"
    ours = support.with_config(denied_algorithms=["[!s]*"])
    for data in Data.NORMAL, Data.NON_FINITE:
        assert "short_attention" in check(ours, Case(problem, data=data))


def test_the_backward_kernel_is_not_taken_for_deterministic(support):
    forward, backward = problems(support, Q, K)
    deterministic = support.with_config(deterministic=True)
    assert uses_cudnn(deterministic, forward)
    assert not uses_cudnn(deterministic, backward)
