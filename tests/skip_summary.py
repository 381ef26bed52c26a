"""A pytest plug-in that ends a run with the number of skips for each backend and cause."""

import collections
import textwrap

import pytest


def backend_of(item):
    """The backend that a test's `support` or its marker names, or None."""
    marker = item.get_closest_marker("backend")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("support", marker.args[0] if marker else None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    report.backend = backend_of(item)  # xdist sends a report's attributes to the main process
    return report


def _backend_and_cause(report):
    backend = getattr(report, "backend", None)  # a module that is skipped whole has none
    cause = report.longrepr[2].removeprefix("Skipped: ")
    if backend:
        cause = cause.split(f"{backend}: ", 1)[-1]  # an unusable backend's error names it first
    return backend or "other", cause.partition(". ")[0]


def pytest_terminal_summary(terminalreporter, config):
    skipped = terminalreporter.stats.get("skipped")
    if not skipped or terminalreporter.hasopt("s") or config.option.no_summary:
        return
    terminalreporter.section("skips by backend and cause (-rs lists them all)")
    counts = collections.Counter(map(_backend_and_cause, skipped))
    for (backend, cause), count in sorted(counts.items()):
        terminalreporter.line(f"{count:5} {backend:9} {textwrap.shorten(cause, 120)}")
