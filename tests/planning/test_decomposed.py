"""Plug-ins that have only the released elementwise steps get softmax, the norms and the rest."""

import math

import numpy as np
import pytest
from hypothesis import given, settings

import dnnbackend as dnn
from dnnbackend.conformance.anchors import anchors, typical
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check
from dnnbackend.conformance.deviations import algorithms
from dnnbackend.ops.features import BASE_DTYPES
from dnnbackend.planning.lowerings import cross_entropy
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


@pytest.mark.parametrize("shape", [(4096, 50257), (1, 150, 512, 512)])
def test_a_large_cross_entropy_needs_a_few_times_its_logits(shape):
    support, logits = Released(), spec(*shape, dtype="float16")
    problem = support.problem("cross_entropy", logits, spec(shape[0], *shape[2:], dtype="int64"))
    assert support.plan(problem).scratch_bytes < 3 * logits.nbytes


@pytest.mark.parametrize("shape", [(7, 5), (2, 3, 2, 5)])
def test_cross_entropy_in_uneven_blocks(monkeypatch, shape):
    monkeypatch.setattr(cross_entropy, "_SMALLEST_BLOCK", math.prod(shape) // 2 + 1)
    support, inputs = Released(), (spec(*shape), spec(shape[0], *shape[2:], dtype="int64"))
    forward = support.problem("cross_entropy", *inputs, smoothing=0.1)
    for problem in forward, support.problem("cross_entropy_backward", *inputs, forward.loss):
        assert "decomposed" in check(support, Case(problem))


@pytest.mark.parametrize(
    ("backend", "dtype"), [(Released, "float32"), (Released, "float64"), (Plain, "float32")]
)
def test_division_at_the_ends_of_the_range(backend, dtype):
    support, limits = backend(), np.finfo(dtype)
    small = [limits.smallest_subnormal, *(limits.tiny * each for each in (0.01, 0.25, 0.3, 1))]
    sizes = np.array([0, *small, 1e-30, 3, limits.max / 3, np.inf, np.nan], dtype)
    b = np.concatenate([sizes, -sizes])
    y = support.elementwise("divide", *map(support.device.to_device, (b[:, None], b)))
    with np.errstate(all="ignore"):
        expected = b[:, None] / b
    np.testing.assert_allclose(y.numpy(), expected, 2 * limits.eps, limits.smallest_subnormal)


def test_the_gradient_of_exp_is_finite_wherever_the_product_is():
    support = Released()
    x, dy = np.array([[89, 100, 185, 150, -120, 100], [0.1, -1e-20, 1e-44, 0, 1e30, 1]], "float32")
    with np.errstate(over="ignore"):
        y, expected = np.exp(x), (dy * np.exp(x.astype("float64"))).astype("float32")
    dx = support.activate_backward(*map(support.device.to_device, (x, y, dy)), "exp")
    np.testing.assert_allclose(dx.numpy(), expected, rtol=1e-6)
