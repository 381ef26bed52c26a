"""Plug-ins that have only a product and the released elementwise steps get attention."""

import numpy as np
import pytest
from hypothesis import given, settings

import dnnbackend as dnn
from dnnbackend.conformance.anchors import anchors, typical
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check
from dnnbackend.conformance.deviations import algorithms
from dnnbackend.ops.features import BASE_DTYPES
from tests.backends import by_formula
from tests.compatibility.test_plugins import assert_nothing_new
from tests.helpers import CASES, spec
from tests.planning.test_decomposed import Plain, Released

OPERATIONS = "attention", "attention_training", "attention_backward"


class ReleasedProduct(Released):
    matmul_runners = Released.elementwise_runners


class PlainProduct(Plain):
    matmul_runners = Plain.elementwise_runners


@pytest.mark.parametrize("operation", OPERATIONS[1:])
def test_a_released_plugin_is_right_and_is_handed_nothing_new(operation):
    support = ReleasedProduct(dnn.Config(denied_algorithms=["packed_copies"]))

    def agrees(case):
        assert check(support, case).keys() & {"query_blocks", "recomputed_log_sum", "empty"}

    settings(max_examples=4)(given(CASES[operation])(agrees))()
    for case in anchors(operation, np.dtype("float32")):
        agrees(case)
    assert_nothing_new(support.handed)
    for problem in support.handed:
        assert {str(each.dtype) for each in problem.operands.values()} <= BASE_DTYPES


@pytest.mark.parametrize("operation", OPERATIONS)
def test_packed_float32_steps_are_enough_for_float16(operation):
    assert "query_blocks" in check(PlainProduct(), typical(operation, np.dtype("float16")))


@pytest.mark.parametrize(("length", "keys"), [(300, 400), (650, 130)])
def test_causal_blocks_with_the_gradient_of_a_mask(reference, length, keys):
    q, k = spec(1, 2, length, 4, dtype="float16"), spec(1, 1, keys, 4, dtype="float16")
    keywords = {"mask": spec(length, keys, dtype="float16"), "causal": True}
    forward = reference.problem("attention_training", q, k, k, **keywords)
    keywords |= {"reserve": forward.log_sum, "mask_gradient": True}
    backward = reference.problem("attention_backward", q, k, k, q, q, **keywords)
    support = reference.with_config(denied_algorithms=["as_float32"])
    for problem in forward, backward:
        assert "query_blocks" in check(support, Case(problem, seed=2))


def test_long_sequences_repeat_a_few_distinct_steps(reference):
    x = spec(1, 2, 8200, 64)
    plan = reference.plan(
        reference.problem("attention", x, x, x, causal=True), algorithm="query_blocks"
    )
    assert len({step.problem for step in plan.steps}) < 60


def test_a_backward_runner_that_needs_the_reserve_gets_one():
    class NeedsReserve(dnn.DnnSupport):
        def attention_runners(self, problem):
            if not problem.lacks_log_sum:
                yield dnn.Runner(problem.kind, by_formula(problem))

    support, x = NeedsReserve(), spec(1, 2, 5, 8)
    plan = support.plan(support.problem("attention_backward", x, x, x, x, x))
    assert algorithms(plan) == ["recomputed_log_sum", "training", "backward"]
