"""Programs with other packages' operations and backends."""

import attrs
import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend import extend
from dnnbackend.reference import ReferenceSupport
from tests.programs.networks import CONV, SHAPE, checked, drawn

LONG = 2000  # NumPy prints only the ends of such an array


@attrs.frozen(kw_only=True, slots=False)
class ShiftProblem(dnn.Problem):
    FAMILY = "shift"
    VALUES = ("amounts",)

    x: dnn.TensorSpec
    y: dnn.TensorSpec

    empty_result = 0.0

    def independent_axes(self):
        return ()

    def launch_values(self, given):
        return {"amounts": given["amounts"]}


class Opaque:
    def __init__(self, array):
        self.array = array.copy()

    def __array__(self, dtype=None, copy=None):
        return self.array

    def __repr__(self):
        return "<amounts>"


@pytest.fixture
def shift(reference, own_registries):
    def describe(x):
        return ShiftProblem(x=x, y=x.like())

    def function(support, x, amounts):
        return support.run_operation(operation, (x,), (), {"amounts": amounts})

    operation = extend.Operation("shift", ShiftProblem, describe, function, inputs="x", outputs="y")
    extend.register_formula(extend.register_operation(operation))(
        lambda problem, given: {"y": given.x + np.asarray(given.amounts)}
    )
    return function


@pytest.mark.parametrize("kind", [np.asarray, Opaque])
def test_each_call_keeps_its_own_launch_values(reference, shift, kind):
    constant = drawn(reference, LONG, seed=1)

    def function(x):
        amounts, sums = np.zeros(LONG), []
        for amounts[LONG // 2] in 1, 2:
            shifted = (shift(reference, each, kind(amounts)) for each in (x, constant))
            sums.append(reference.elementwise("add", *shifted))
        return sums

    checked(reference, function, drawn(reference, LONG))


def test_a_hook_for_all_other_families_gets_no_step_that_only_programs_state(reference):
    class Delegating(ReferenceSupport):
        def default_runners(self, problem):
            def launch(call):
                reference.plan(problem)(*(getattr(call, name) for name in problem.operands))

            yield dnn.Runner("delegated", launch, handles=problem.features)

    support = Delegating()
    w, filters = drawn(support, 4, 4), drawn(support, 4, 4, 3, 3)

    def gated(x):
        means = support.reduce("mean", x, (2, 3)).reshape((2, 4))
        gate = support.linear(support.linear(means, w), w).reshape((2, 4, 1, 1))
        return support.convolve(support.elementwise("multiply", x, gate), filters, CONV)

    assert "delegated" in checked(support, gated, drawn(support, *SHAPE)).explain()
