"""The suite itself: what it catches, what it lets pass, and what it reports."""

import argparse
import json
import os
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.conformance import adjoint, command, workers
from dnnbackend.conformance.anchors import typical
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import judge
from dnnbackend.conformance.deviations import Deviation, read_deviations
from dnnbackend.conformance.report import Failure, Report, Result
from dnnbackend.conformance.suite import PROFILES, conform, select, select_required
from dnnbackend.reference import ReferenceSupport
from tests.backends import by_formula
from tests.conformance import (  # noqa: F401
    wrong_attention,
    wrong_linear,
    wrong_resampling,
    wrong_rows,
    wrong_tensor,
)
from tests.conformance.queued_device import QueuedSupport
from tests.conformance.wrong_backends import WRONG
from tests.helpers import oracle

ROOT = Path(__file__).parents[2]
HERE = "tests.conformance.test_suite"

IgnoresDilation, SkipsNan = WRONG["ignored_dilation"][1], WRONG["maximum_skips_nan"][1]


@pytest.mark.parametrize("fault", WRONG)
def test_the_quick_profile_catches_a_wrong_backend(fault):
    operation, backend = WRONG[fault]
    # Any failure fails the profile, so the type that the fault is about may as well come first.
    about = next(
        (name for name in ("int8", "int64", "bfloat16") if name in fault),
        "float16" if "16" in fault else "float32",
    )
    pairs = sorted(
        (pair for pair in select() if pair[0] == operation), key=lambda pair: pair[1] != about
    )
    results = (conform(backend(), *pair, shrink=False) for pair in pairs)
    message = next((result.failure.message for result in results if result.failure), "not caught")
    expected = "ZeroDivisionError" if fault.startswith("raises") else "faulty: |side_stream: "
    assert re.search(expected, message)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sums_in_16_bits_are_a_deviation_within_a_bound_of_their_own(dtype):
    class Narrow(dnn.DnnSupport):
        scale = 1

        def convolution_runners(self, problem):
            def launch(call):
                x, w, y = (np.asarray(each)[:, :, 0] for each in (call.x, call.w, call.y))
                y[...] = 0
                for channel in range(x.shape[1]):
                    y[...] = y + self.scale * np.outer(x[:, channel], w[:, channel].astype(float))

            if problem.x.rank == 3 and problem.dtype == dtype:
                yield dnn.Runner("narrow", launch, traits={"narrow_sums"})

    support, x = Narrow(), dnn.TensorSpec((40, 600, 1), dtype)
    case = Case(support.problem("convolve", x, x, dnn.ConvolutionDescriptor()))
    assert judge(support, case)[0].deviation == "trait narrow_sums: rounds partial sums to 16 bits"
    with pytest.raises(dnn.UnsupportedError, match=r"deviates \(narrow_sums\)"):
        support.with_config(allow_deviations=False).plan(case.problem, algorithm="narrow")
    support.scale = 1.3
    with pytest.raises(AssertionError, match="elements are wrong"):
        judge(support, case)


def test_a_right_backend_on_new_hardware_passes():
    result = conform(QueuedSupport(), "activate_backward", "float16")
    assert (result.failure, result.unsupported) == (None, 0)
    assert result.passed >= PROFILES["quick"]


def test_a_failure_shrinks_and_its_reproducer_fails_alike():
    failure = conform(
        IgnoresDilation(), "convolve", "float32", backend=f"{HERE}:IgnoresDilation"
    ).failure
    assert re.match(r"faulty: y\[.*\] is .*, not .* within ", failure.message)
    with pytest.raises(AssertionError) as caught:
        exec(failure.reproducer, names := {})
    assert str(caught.value) == failure.message
    assert names["problem"].x.size <= 12
    assert len(failure.reproducer.splitlines()) < 16


def test_the_seed_decides_the_cases(reference):
    first, again, other = (conform(reference, "lrn", "float32", seed=seed) for seed in (1, 1, 2))
    assert first == again != other


class Choosy(dnn.DnnSupport):
    """Runs only unstrided 2-D forward convolution in float32."""

    name = "choosy"

    def convolution_runners(self, problem):
        if (problem.kind, problem.x.rank, problem.dtype) == ("forward", 4, "float32"):
            yield dnn.Runner("only", by_formula(problem))


def test_a_backend_that_supports_little_still_gets_real_cases():
    supported, unsupported = (
        conform(Choosy(), "convolve", t, cases=40) for t in ("float32", "float64")
    )
    assert supported.passed >= 30
    assert supported.unsupported > 0
    assert (unsupported.passed, unsupported.failure) == (0, None)


def test_the_adjoint_check_sees_a_gradient_that_is_not_the_forwards():
    case = typical("convolve_backward_data", np.dtype("float64"))
    inputs, gradients = oracle(case)
    forward, arrays = adjoint.forward_case(case, inputs)
    y = ReferenceSupport().plan(forward.problem)(arrays["x"], arrays["w"]).numpy()

    def mismatch(dx):
        return adjoint.mismatch(
            case.problem, (inputs | {"dx": dx}, {"dx": 0}), (arrays | {"y": y}, {"y": 0})
        )

    assert mismatch(gradients["dx"]) is None
    assert "<y, dy>" in mismatch(gradients["dx"] * (1 + 1e-6))


DECLARED = """
[[deviation]]
operation = "pool"
algorithm = "fault*"
data = "non_finite"
reason = "the maximum skips NaN"

[[deviation]]
operation = "pool*"
feature = "ceil_mode"
dtype = "int8"
reason = "long since fixed"
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[deviation]]\noperation = 'pol'\nreason = 'x'", "deviation 1: .* did you mean 'pool'"),
        ("[[deviation]]\noperation = 'pool'", "needs a 'reason'"),
        ("[[deviation]]\noperaton = 'pool'", "did you mean 'operation'"),
        ("[deviation]\noperation = 'pool'", r"headed \[\[deviation\]\]"),
        ("operation = ", "cannot read"),
    ],
)
def test_a_bad_deviations_file(tmp_path, text, message):
    (path := tmp_path / "declared.toml").write_text(text)
    with pytest.raises(dnn.ConfigError, match=message):
        read_deviations(path)


def test_no_declaration_excuses_a_stray_write(tmp_path):
    (path := tmp_path / "declared.toml").write_text(
        "[[deviation]]\noperation = '*'\nreason = 'all'"
    )
    result = conform(
        WRONG["output_overrun"][1](),
        "activate",
        "float32",
        deviations=read_deviations(path),
        shrink=False,
    )
    assert "memory around y was overwritten" in result.failure.message


def run(*words):
    command.add_arguments(parser := argparse.ArgumentParser())
    return command.run(parser.parse_args(map(str, words)))


def test_the_command_counts_declared_deviations_apart(tmp_path, capsys):
    words = "--backend", f"{HERE}:SkipsNan", "-k", "pool-float32", "--no-shrink"
    assert run(*words) == 1
    assert "FAILED pool-float32" in capsys.readouterr().out
    declared, as_json, page = (tmp_path / name for name in ("declared.toml", "r.json", "r.md"))
    declared.write_text(DECLARED, "utf-8-sig", newline="\r\n")
    assert run(*words, "--deviations", declared, "--json", as_json, "--markdown", page) == 0
    report = json.loads(as_json.read_text())
    [result] = (each for each in report["results"] if each["operation"] == "pool")
    assert (report["conforms"], report["device"], result["failed"]) == (True, "CPU", 0)
    assert result["passed"] > result["deviations"]["the maximum skips NaN"] > 0
    assert 0 <= result["worst_error"] <= 1
    assert report["unused_deviations"] == ["long since fixed"]
    assert (
        f"| pool | float32 | {result['passed']} | 0 | 0 | {report['deviated']} |"
        in page.read_text()
    )


def test_a_backend_that_supports_nothing_does_not_pass(capsys):
    """The core alone can do an empty batch, and a host backend's copies."""
    assert run("--backend", "dnnbackend:DnnSupport", "-k", "pad-float32", "-k", "pool-float32") == 1
    assert "since it passed nothing" in capsys.readouterr().out


def test_what_is_required_must_be_supported(tmp_path, capsys):
    words = "--backend", f"{HERE}:Choosy", "-k", "lrn-float32", "--cases", 1, "-j", 1
    assert run(*words, "--require", "convolve-float32") == 0
    assert capsys.readouterr().out.endswith(
        "The backend conforms in what it supports. It passed cases in 1 of 2 operations, and in "
        f"1 of 2 pairs of operation and type. Another {len(select()) - 2} pairs were not run.\n"
    )
    required = "--require", "convolve-float32", "--require", "pool-float32"
    assert run(*words, *required, "--json", tmp_path / "report.json") == 1
    assert "does not conform, since it lacks pool-float32." in capsys.readouterr().out
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["conforms"], report["missing"]) == (False, ["pool-float32"])


def test_a_required_whole_name_means_only_itself():
    def names(pattern, part=0):
        return {pair[part] for pair in select_required([pattern])}

    assert names("convolve") == names("Convolve-float32") == {"convolve"}
    assert names("float16", part=1) == {"float16"}
    assert names("lrn*") == {"lrn", "lrn_backward"}
    assert names("quantized") == {"convolve_quantized", "matmul_quantized"}


class Crashes(ReferenceSupport):
    def lrn_runners(self, problem):
        {"float16": lambda: os._exit(3), "float32": sys.exit}[str(problem.dtype)]()

    def ctc_runners(self, problem):
        threading.Event().wait()


def test_a_crash_or_an_exit_is_a_failure_and_the_rest_still_runs(capsys):
    chosen = "-k", "lrn-float16", "-k", "lrn-float32", "-k", "pad-float32"
    assert run("--backend", f"{HERE}:Crashes", *chosen, "--no-shrink") == 1
    out = capsys.readouterr().out
    assert "FAILED lrn-float16\nthe backend ended the process, with status 3\nin lrn(" in out
    assert "SystemExit" in out
    assert re.search(r"\n1\d passed, 2 failed", out)


def test_a_hang_is_a_failure(capsys):
    assert run("--backend", f"{HERE}:Crashes", "-k", "ctc_loss-float32", "--timeout", 1) == 1
    assert "one case took more than 1 s" in capsys.readouterr().out


def test_a_backend_that_only_deviates_passes_nothing():
    class AlwaysWrong(dnn.DnnSupport):
        def activation_runners(self, problem):
            yield dnn.Runner(
                "wrong", lambda call: np.asarray(call.y).fill(77), handles=set(dnn.Feature)
            )

    declared = [Deviation(operation="*", reason="all")]
    result = conform(AlwaysWrong(), "activate", "float32", cases=40, deviations=declared)
    assert (result.passed, result.failure, list(result.deviations)) == (0, None, ["all"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-k", "convolv3"], "did you mean 'convolve'"),
        (["--require", "convolv3"], "did you mean 'convolve'"),
        (["--cases", "0"], "--cases must be at least 1"),
        (["--json", "missing/report.json"], "cannot be written"),
        (["--json", "report", "--markdown", "report"], "already used"),
        (["--backend", "referense"], "did you mean 'reference'"),
    ],
)
def test_a_bad_argument_is_refused_before_any_work(words, message, capsys):
    with pytest.raises(dnn.DnnError, match=message):
        run(*words)
    assert not capsys.readouterr().out


def test_a_backends_text_stays_text():
    text = "<b>a|b</b> \x1b[2J"
    result = Result("pool", "float32", 1, 0, {text: 1}, {text: 1}, 0.5, text, Failure(text, ""))
    report = Report({"backend": text}, [result])
    shown = [line for line in report.to_markdown().splitlines() if not line.startswith("    ")]
    assert not re.search(r"(?<!\\)<|a\|b", "\n".join(shown))
    assert "\x1b" not in report.to_markdown() + report.terminal_header() + report.terminal_summary()


def test_the_pytest_class(pytester):
    pytester.makepyfile(f"""
        from dnnbackend.conformance import ConformanceSuite
        from {HERE} import Choosy

        class TestChoosy(ConformanceSuite):
            backend = Choosy
            require = ["lrn"]
    """)
    outcome = pytester.runpytest("-k", "something or [convolve-float or [pool-float32 or [lrn-bf")
    # float16 runs through the lowering to float32.
    outcome.assert_outcomes(passed=3, skipped=2, failed=1)
    outcome.stdout.fnmatch_lines(["*lrn-bfloat16 is required, but passed no case*"])


def test_the_example_plug_in(monkeypatch):
    monkeypatch.syspath_prepend(folder := ROOT / "examples/fft_plugin")
    assert len((folder / "dnnbackend_fft.py").read_text().splitlines()) < 60
    support = dnn.get_backend("dnnbackend_fft:FftSupport")
    assert support.plan(typical("convolve", np.dtype("float32")).problem).algorithm == "fft"
    result = conform(support, "convolve", "float32")
    assert result.failure is None
    assert result.runs_by_algorithm["fft"] > 10


class TellsItsThreads(dnn.DnnSupport):
    def activation_runners(self, problem):
        raise RuntimeError(f"threads: {os.environ.get('OMP_NUM_THREADS')}")


@pytest.mark.parametrize(("setting", "threads"), [(None, 3), ("5", 5)])
def test_workers_share_the_cores_unless_told_otherwise(monkeypatch, setting, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if setting:
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
    backend = f"{__name__}:TellsItsThreads"
    pairs, options = [("activate", "float32")], {"backend": backend, "shrink": False}
    [result] = workers.results(dnn.Config(backend=backend), pairs, 2, 60, **options)
    assert f"threads: {threads}" in result.failure.message
    assert os.environ.get("OMP_NUM_THREADS") == setting
