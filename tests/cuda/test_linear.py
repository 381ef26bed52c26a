"""Which fully connected layers are one cuBLASLt product."""

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check
from tests.cuda.helpers import LAYER_KERNELS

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
    support = support.with_config(denied_algorithms=LAYER_KERNELS)
    problem = layer(support, leading, outputs, dtype)
    assert support.plan(problem).algorithm == "gemm0"
    assert "gemm0" in check(support, Case(problem))


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh"])
def test_with_cublas_an_activation_is_one_more_step(support, activation):
    support = support.with_config(denied_algorithms=[*LAYER_KERNELS, "implicit_gemm*"])
    problem = layer(support, (3, 10), 40, "float16", activation=activation)
    assert [step.algorithm for step in support.plan(problem).steps] == ["gemm0", "kernel"]
    assert "unfused" in check(support, Case(problem))


@pytest.mark.parametrize("outputs", [40, 7])
def test_without_hoppers_kernel_an_activation_is_still_fused(support, outputs):
    support = support.with_config(denied_algorithms=LAYER_KERNELS)
    problem = layer(support, (3, 50), outputs, "float16", activation="gelu")
    algorithm = support.plan(problem).algorithm
    assert algorithm.startswith("implicit_gemm")
    assert algorithm in check(support, Case(problem))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_relu_keeps_nan_unless_the_runner_says_that_it_may_not(support, dtype):
    """At this size, cuBLASLt's own ReLU gives 0."""
    x, w, bias = (support.device.full(shape, np.nan, dtype) for shape in ((1, 1), (7, 1), (7,)))
    image, filters, conv = x[..., None, None], w[..., None, None], dnn.ConvolutionDescriptor()
    exact = support.with_config(allow_deviations=False)
    for y in (
        support.linear(x, w, bias=bias, activation="relu"),
        exact.fused_convolve(image, filters, conv, bias=bias, activation="relu"),
    ):
        assert np.isnan(y.numpy().astype(np.float32)).all()
