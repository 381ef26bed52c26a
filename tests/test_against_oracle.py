"""Every runner of every backend, on drawn problems."""

import pytest
from hypothesis import assume, given

from dnnbackend.conformance.check import check
from dnnbackend.conformance.strategies import CASES
from dnnbackend.runtime.dtypes import float64


@pytest.mark.parametrize("operation", CASES)
def test_every_runner_agrees_with_the_oracle(support, operation):
    @given(CASES[operation])
    def agrees(case):
        checked = check(support, case)
        if not checked:
            # An unsupported case is no pass, and only these gaps are expected.
            problem = case.problem
            needs_miopen = "convolve" in operation or "rnn" in operation
            gap = support.name == "rocm" and (
                (needs_miopen and problem.dtype == float64) or "projection" in problem.features
            )
            assert gap or (case.data == "non_finite" and support.runners(problem)), case
            assume(False)

    agrees()
