"""The pointwise kernel's ways through memory. The suite's tensors are too small for most."""

import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check
from dnnbackend.ops.activation import activate
from dnnbackend.ops.tensor import elementwise
from tests.helpers import spec

pytestmark = pytest.mark.backend("rocm", "cuda")


@pytest.fixture
def ours(support):
    return support.with_config(denied_algorithms=["miopen", "as_*", "*_copies", "*_layout"])


@pytest.mark.parametrize("size", [1, 7, 2**16, 2**16 + 7, 2**16 + 2041])
def test_a_tail_that_fills_no_vector(ours, size):
    assert "kernel" in check(ours, Case(activate(spec(size, dtype="float16"), "silu")))


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((37, 37, 7, 7), "channels_first"),  # a vector may span two planes
        ((37, 37, 8, 8), "channels_first"),
        ((99, 111, 2, 3), "channels_first"),  # or three
        ((37, 37, 7, 7), "channels_last"),
        ((37, 40, 7, 7), "channels_last"),
    ],
)
def test_a_broadcast_bias(ours, shape, layout):
    x, bias = spec(*shape, dtype="float16", layout=layout), spec(shape[1], 1, 1, dtype="float16")
    assert "kernel" in check(ours, Case(elementwise(x, bias, "add", frozenset())))


@pytest.mark.parametrize("batch", [1, 3])
def test_a_thread_takes_several_rows_that_share_a_vector(ours, batch):
    """The last part of the rows is shorter than the others."""
    x = spec(3, 520, 37, 37, dtype="float16", layout="channels_last")
    gate = spec(batch, 520, 1, 1, dtype="float16")
    assert "kernel" in check(ours, Case(elementwise(x, gate, "multiply", frozenset())))


@pytest.mark.parametrize("strides", [(5000, 66, 1), (5000, 68, 1), (-9500, 131, 2)])
def test_a_result_with_gaps(ours, strides):
    problem = activate(spec(15, 71, 64), "relu")
    gaps = dnn.TensorSpec(problem.x.shape, "float32", strides)
    assert "kernel" in check(ours, Case(problem.with_outputs({"y": gaps})))


@pytest.mark.parametrize(("dtype", "passes"), [("float16", 1), ("int8", 2)])
def test_an_unfused_convolution_ends_in_one_pass(support, dtype, passes):
    """int8 first converts its sums to float32."""
    x, w = spec(2, 4, 5, 5, dtype=dtype), spec(4, 4, 1, 1, dtype=dtype)
    bias = spec(4, dtype="float32" if dtype == "int8" else dtype)
    options = {"bias": bias, "side_input": x, "conv_scale": 0.002, "activation": "gelu"}
    problem = support.problem("fused_convolve", x, w, dnn.ConvolutionDescriptor(), **options)
    _, *rest = support.plan(problem, algorithm="unfused").steps
    assert [step.algorithm for step in rest] == ["kernel"] * passes
    assert "unfused" in check(support, Case(problem, {"conv_scale": 0.002, "side_scale": 1.0}))
