"""The suite as a pytest class."""

import os
from typing import ClassVar

import pytest

from dnnbackend.config import Config
from dnnbackend.conformance.command import SETTINGS
from dnnbackend.conformance.deviations import read_deviations
from dnnbackend.conformance.report import Result
from dnnbackend.conformance.suite import case_count, conform, select
from dnnbackend.registry import get_backend
from dnnbackend.support import DnnSupport


class ConformanceSuite:
    """Subclass this under a name that starts with `Test`, and set `backend`.

    There is a test for each operation and type. An unsupported one is skipped, and one that only
    shows declared deviations is an expected failure.
    """

    backend: ClassVar[str | type[DnnSupport]]  # a name, "module:Class", or the class itself
    profile: ClassVar[str] = "quick"
    seed: ClassVar[int] = 0
    deviations: ClassVar[str | os.PathLike[str] | None] = None

    @pytest.fixture
    def backend_under_test(self) -> DnnSupport:
        """Override this to open the backend in your own way."""
        if isinstance(self.backend, str):
            return get_backend(self.backend, config=Config.load(**SETTINGS))
        return self.backend(Config.load(**SETTINGS))

    def run(self, support: DnnSupport, operation: str, dtype: str) -> Result:
        kind = type(support)
        return conform(
            support.with_config(**SETTINGS),
            operation,
            dtype,
            cases=case_count(self.profile),
            seed=self.seed,
            deviations=read_deviations(self.deviations) if self.deviations else (),
            backend=f"{kind.__module__}:{kind.__qualname__}",
        )

    @pytest.mark.parametrize(("operation", "dtype"), select())
    def test_conforms(self, backend_under_test: DnnSupport, operation: str, dtype: str) -> None:
        result = self.run(backend_under_test, operation, dtype)
        if result.failure:
            pytest.fail(str(result.failure), pytrace=False)
        if result.deviations and not result.passed:
            pytest.xfail("; ".join(result.deviations))
        if not result.passed:
            pytest.skip(f"the {backend_under_test.name} backend does not support this")

    def test_supports_something(self, backend_under_test: DnnSupport) -> None:
        """Otherwise every other test is skipped, and the run would look like a success."""
        if not any(self.run(backend_under_test, *pair).passed for pair in select()):
            pytest.fail(
                f"the {backend_under_test.name} backend passes no case at all", pytrace=False
            )
