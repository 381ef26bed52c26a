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
            # An unsupported case is no pass, and only this gap is expected.
            gap = support.name == "rocm" and case.problem.dtype == float64
            assert gap or (case.data == "non_finite" and support.runners(case.problem)), case
            assume(False)

    agrees()
