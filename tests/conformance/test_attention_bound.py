"""The bound of attention admits what fused kernels do. The wrong backends differ in one step."""

import pytest

import dnnbackend as dnn
from dnnbackend.conformance.suite import conform
from tests.conformance.wrong_attention import HANDLES, Fused
from tests.conformance.wrong_backends import WRONG, tf32, wrong

OTHERS = ["numpy", "direct", "*_*"]  # the reference's runners, and the lowerings


class InTf32(Fused):
    def product(self, a, b):
        return tf32(a) @ tf32(b)


@pytest.mark.parametrize(
    ("operation", "dtype", "kernel"),
    [
        ("attention_training", "bfloat16", Fused),
        ("attention_training", "float32", InTf32),
        ("attention_backward", "float16", Fused),
    ],
)
def test_a_fused_kernel_conforms(operation, dtype, kernel):
    @wrong(operation, HANDLES, traits={"tf32"} if kernel is InTf32 else ())
    def right_attention(t):
        return kernel(t).results()

    support = WRONG.pop("right_attention")[1](dnn.Config(allow_tf32=True, denied_algorithms=OTHERS))
    result = conform(support, operation, dtype, shrink=False)
    assert result.failure is None
    assert result.runs_by_algorithm["faulty"] >= 12
