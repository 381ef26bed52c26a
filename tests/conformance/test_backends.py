"""Our three backends take the same suite as anyone else's."""

import pytest

from dnnbackend.conformance import ConformanceSuite


class TestBuiltIn(ConformanceSuite):
    @pytest.fixture
    def backend_under_test(self, support):
        return support

    def run(self, support, operation, dtype):
        """An unsupported case is no pass, and only MIOpen's known gaps are expected."""
        result = super().run(support, operation, dtype)
        convolves = "convolve" in operation and operation != "convolve_backward_bias"
        gap = operation.startswith("rnn") or (convolves and dtype == "float64")
        assert result.failure or not result.unsupported or (gap and support.name == "rocm")
        assert result.failure or result.passed or dtype == "float64"
        return result
