"""Which fully connected layers are one cuBLASLt product."""

import itertools

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check

pytestmark = pytest.mark.backend("cuda")


def layer(support, leading, outputs, dtype, **settings):
    x, w, bias, y = (
        dnn.TensorSpec(shape, dtype)
        for shape in ((*leading, 48), (outputs, 48), (outputs,), (*leading, outputs))
    )
    return support.problem("linear", x, w, bias=bias, side_input=y, **settings)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("leading", "outputs"), [((3, 10), 40), ((), 40), ((1,), 7), ((5,), 1), ((4, 1), 16)]
)
def test_the_bias_and_the_side_input_are_fused(support, leading, outputs, dtype):
    problem = layer(support, leading, outputs, dtype)
    assert support.plan(problem).algorithm == "gemm0"
    assert "gemm0" in check(support, Case(problem))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_any_other_activation_is_one_more_step(support, activation):
    problem = layer(support, (3, 10), 40, "float16", activation=activation)
    assert [step.algorithm for step in support.plan(problem).steps] == ["gemm0", "kernel"]
    assert "unfused" in check(support, Case(problem))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_fused_relu_keeps_nan_or_says_that_it_may_not(support, dtype):
    """cuBLASLt has other kernels for each size and alignment."""
    support, checked = support.with_config(allow_tf32=True), 0
    sizes = 1, 7, 16, 58, 100, 256, 1024
    for rows, inputs, outputs in itertools.product((1, 16, 49, 3000), sizes, sizes):
        shapes = (rows, inputs), (outputs, inputs), (outputs,)
        x, w, bias = (support.device.full(shape, np.nan, dtype) for shape in shapes)
        problem = support.problem("linear", x, w, bias=bias, activation="relu")
        for runner in support.runners(problem):
            if runner.name.startswith("gemm") and "non_finite" not in runner.traits:
                y = support.plan(problem, algorithm=runner.name)(x, w, bias).numpy()
                assert np.isnan(y.astype(np.float32)).all(), (runner.name, problem)
                checked += 1
    assert checked or support.device.capability != 90
