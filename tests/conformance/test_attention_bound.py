"""The bound of attention admits what fused kernels do. The wrong backends differ in one step."""

import pytest

from dnnbackend.conformance.suite import conform
from tests.conformance.wrong_attention import HANDLES, Fused
from tests.conformance.wrong_backends import WRONG, tf32, wrong


class InTf32(Fused):
    def product(self, a, b):
        return tf32(a) @ tf32(b)


@pytest.mark.parametrize("operation", ["attention_training", "attention_backward"])
@pytest.mark.parametrize(
    ("dtype", "kernel"),
    [("float16", Fused), ("bfloat16", Fused), ("float32", Fused), ("float32", InTf32)],
)
def test_a_fused_kernel_conforms(operation, dtype, kernel):
    @wrong(operation, HANDLES, traits={"tf32"} if kernel is InTf32 else ())
    def right_attention(t):
        return kernel(t).results()

    support = WRONG.pop("right_attention")[1]().with_config(allow_tf32=True)
    result = conform(support, operation, dtype, shrink=False)
    assert result.failure is None
    assert result.runs_by_algorithm["faulty"] >= 12
