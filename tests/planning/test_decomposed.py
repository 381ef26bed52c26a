"""Plug-ins that have only the released elementwise steps get softmax, the norms and the rest."""

import math

import numpy as np
import pytest
from hypothesis import given, settings

import dnnbackend as dnn
from dnnbackend.conformance.anchors import anchors, typical
from dnnbackend.conformance.check import check
from dnnbackend.conformance.deviations import algorithms
from dnnbackend.ops.features import BASE_DTYPES
from tests.backends import by_formula
from tests.compatibility.released import Released
from tests.compatibility.test_plugins import assert_nothing_new
from tests.helpers import CASES, spec

FAMILIES = "softmax", "cross_entropy", "layer_norm", "group_norm", "reduce"
OPERATIONS = [name for name in dnn.DnnSupport.OPERATIONS if name.startswith(FAMILIES)]
FLOAT32 = np.dtype("float32")


class Plain(dnn.DnnSupport):
    """Has packed float32 arithmetic alone, which never works in place."""

    def elementwise_runners(self, problem):
        if problem.dtype == "float32":
            yield dnn.Runner("mine", by_formula(problem), handles={"scaled", "broadcast"})

    activation_runners = elementwise_runners


def leaves(support, *arguments, **keywords):
    plan = support.plan(support.problem(*arguments, **keywords), algorithm="decomposed")
    return algorithms(plan, leaves_only=True)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_released_plugin_is_right_and_is_handed_nothing_new(operation):
    support = Released()

    def agrees(case):
        ran = check(support, case).keys() & {"decomposed", "empty"}
        assert ran or case.problem.features & {"log", "gelu"}  # not every type has these lowered

    settings(max_examples=4)(given(CASES[operation])(agrees))()
    for case in anchors(operation, FLOAT32):
        agrees(case)
    assert_nothing_new(support.handed)
    for problem in support.handed:
        assert {str(each.dtype) for each in problem.operands.values()} <= BASE_DTYPES
        assert getattr(problem, "operation", "add") in ("add", "multiply", "min", "max")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_plain_float32_arithmetic_is_enough_for_float16(operation):
    assert "decomposed" in check(Plain(), typical(operation, np.dtype("float16")))


def test_a_backends_own_reduction_is_used():
    class Reduces(Plain):
        def reduce_runners(self, problem):
            yield dnn.Runner("own_reduction", by_formula(problem))

    assert leaves(Reduces(), "softmax", spec(4, 100)).count("own_reduction") == 2


def test_an_activation_that_the_plugin_lacks_is_refused_not_dropped():
    support = Released()
    with pytest.raises(dnn.UnsupportedError, match=r"nothing runs its step activate\(.*log"):
        support.plan(support.problem("group_norm", spec(1, 2, 2), 1, activation="log"))


def test_the_steps_grow_with_the_logarithm_of_the_row():
    support, labels = Released(), spec(2, dtype="int64")
    short, long = (len(leaves(support, "cross_entropy", spec(2, n), labels)) for n in (8, 8192))
    assert long - short <= 6 * math.log2(8192 / 8)  # five reductions, and the class indices


def test_more_classes_than_float32_counts_are_refused():
    support = Released()
    problem = support.problem("cross_entropy", spec(1, 2**24 + 1), spec(1, dtype="int32"))
    assert not support.runners(problem)
