"""The suite as a pytest class."""

import os
from collections.abc import Sequence
from typing import ClassVar

import pytest

from dnnbackend.config import Config
from dnnbackend.conformance.command import SETTINGS
from dnnbackend.conformance.deviations import read_deviations
from dnnbackend.conformance.report import Result
from dnnbackend.conformance.suite import case_count, conform, select, select_required
from dnnbackend.registry import get_backend
from dnnbackend.support import DnnSupport


class ConformanceSuite:
    """Subclass this under a name that starts with `Test`, and set `backend`.

    There is a test for each operation and type. An unsupported one is skipped, and one that only
    shows declared deviations is an expected failure.

    Attributes:
        backend: A name, "module:Class", or the class itself.
        profile: "quick" or "thorough".
        seed: Chooses the random cases.
        deviations: The path of a TOML file of declared deviations.
        require: Patterns, as for `--require`. What they match fails if it is unsupported.
    """

    backend: ClassVar[str | type[DnnSupport]]
    profile: ClassVar[str] = "quick"
    seed: ClassVar[int] = 0
    deviations: ClassVar[str | os.PathLike[str] | None] = None
    require: ClassVar[Sequence[str]] = ()

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """This runs after the test module's imports, which may add operations to the suite."""
        if metafunc.function is ConformanceSuite.test_conforms:
            metafunc.parametrize(("operation", "dtype"), select())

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

    def test_conforms(self, backend_under_test: DnnSupport, operation: str, dtype: str) -> None:
        result = self.run(backend_under_test, operation, dtype)
        if result.failure:
            pytest.fail(str(result.failure), pytrace=False)
        patterns = [self.require] if isinstance(self.require, str) else self.require
        if not result.passed and (operation, dtype) in select_required(patterns):
            pytest.fail(f"{operation}-{dtype} is required, but passed no case", pytrace=False)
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
