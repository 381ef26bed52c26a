"""The conformance suite: tests a backend's runners against the oracle. See docs/conformance.md."""

from typing import TYPE_CHECKING, Any

from dnnbackend.errors import from_extra

if TYPE_CHECKING:
    from dnnbackend.conformance.testing import ConformanceSuite

__all__ = ["ConformanceSuite"]


def __getattr__(name: str) -> Any:
    # The command line verifies with this package's bounds, and must not need pytest for that.
    if name == "ConformanceSuite":
        with from_extra("conformance", "pytest", "hypothesis"):
            from dnnbackend.conformance.testing import ConformanceSuite
        return ConformanceSuite
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
