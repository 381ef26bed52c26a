"""A run ends with counts of its skips, not with a line for each."""

import pytest

from tests.frameworks import ROOT

TESTS = """
import pytest

@pytest.mark.parametrize("support", ["rocm", "cuda"])
@pytest.mark.parametrize("number", range(3))
def test_unusable(support, number):
    pytest.skip(f"no backend is usable {support}: found no GPU. Check the driver.")

@pytest.mark.backend("rocm")
@pytest.mark.skipif(True, reason="needs the simulator")
def test_marked(): ...

@pytest.mark.xfail
def test_expected_failure(): assert False

def test_failure(): assert False

def test_error(missing_fixture): ...
"""


@pytest.fixture
def run(pytester, monkeypatch):
    pytester.makepyfile(
        test_a=TESTS, test_b="import pytest\npytest.skip('x', allow_module_level=1)"
    )
    pytester.makeini("[pytest]\nmarkers = backend")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return lambda *words: pytester.runpytest_subprocess("-p", "tests.skip_summary", *words).stdout


@pytest.mark.parametrize("words", [(), ("-p", "xdist.plugin", "-n", "2")], ids=["alone", "xdist"])
def test_skips_are_counted_and_failures_are_listed(run, words):
    if words:
        pytest.importorskip("xdist")
    output = run(*words)
    output.fnmatch_lines(
        [
            "*= skips by backend and cause *",
            "    3 cuda      found no GPU",
            "    1 other     x",
            "    3 rocm      found no GPU",
            "    1 rocm      needs the simulator",
            "*= short test summary info =*",
            "FAILED *test_failure*",
            "ERROR *test_error*",
        ],
        consecutive=True,
    )


def test_rs_gives_the_full_list(run):
    output = run("-rs")
    output.fnmatch_lines(["SKIPPED *test_a.py:* cuda: found no GPU. Check the driver."])
    output.no_fnmatch_line("*skips by backend*")
