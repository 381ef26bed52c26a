"""Our three backends take the same suite as anyone else's."""

import pytest

from dnnbackend.conformance import ConformanceSuite
from dnnbackend.conformance.suite import conform

CONVOLUTIONS = "convolve", "fused_convolve", "convolve_backward_data", "convolve_backward_filter"
# Runners that take only some problems, and the operations in which the float16 cases reach them.
PORTABLE = {"depthwise": CONVOLUTIONS}
SPECIALISED = {
    "rocm": PORTABLE,
    "cuda": {
        **PORTABLE,
        "grouped": CONVOLUTIONS,
        "implicit_gemm": CONVOLUTIONS[:2],
        "gemm": (*CONVOLUTIONS[2:], "convolve", "matmul", "linear"),
        "eng": ("attention", "attention_training", "attention_backward"),
        "outer_product": ("matmul",),
    },
}


class TestBuiltIn(ConformanceSuite):
    @pytest.fixture
    def backend_under_test(self, support):
        return support

    def run(self, support, operation, dtype):
        """An unsupported case is no pass, and only MIOpen's known gaps are expected."""
        if operation == "compile" and support.device.is_simulated:  # each new kernel takes seconds
            result = conform(support, operation, dtype, cases=3)
        else:
            result = super().run(support, operation, dtype)
        convolves = "convolve" in operation and operation != "convolve_backward_bias"
        convolves |= operation == "compile"
        gap = operation.startswith("rnn") or (convolves and dtype == "float64")
        assert result.failure or not result.unsupported or (gap and support.name == "rocm")
        assert result.failure or result.passed or dtype == "float64"
        for prefix, operations in SPECIALISED.get(support.name, {}).items():
            if dtype == "float16" and operation in operations and not result.failure:
                assert any(name.startswith(prefix) for name in result.runs_by_algorithm), prefix
        return result
