"""`dnnbackend check`, on few enough layers and operations to be quick."""

import json
import os
import signal
from pathlib import Path

import pytest

from dnnbackend.cli import layers
from dnnbackend.conformance import suite
from dnnbackend.driver import parse_command
from dnnbackend.reference import ReferenceSupport

HERE = "tests.cli.test_check"
PAIRS = [("pad", "float16"), ("activate", "float32"), ("bias_add", "float32")]
NAMES = ["ResNet batch norm, training", "ResNet 1x1"]


class CrashesAtWork(ReferenceSupport):
    def activation_runners(self, problem):
        os.write(2, b"vendor: \x1b[31mgoodbye\n")
        os.kill(os.getpid(), signal.SIGSEGV)

    batch_norm_runners = activation_runners


class Hangs(ReferenceSupport):
    def batch_norm_runners(self, problem):
        signal.pause()


class EndsItsParent(ReferenceSupport):
    def convolution_runners(self, problem):
        os.kill(os.getppid(), signal.SIGTERM)
        signal.pause()


class CrashesAtOnce(ReferenceSupport):
    @classmethod
    def open_device(cls, ordinal):
        os.abort()


@pytest.fixture
def check(cli, monkeypatch):
    monkeypatch.setattr(suite, "select", lambda: PAIRS)
    monkeypatch.setattr(layers, "LAYERS", {name: layers.LAYERS[name] for name in NAMES})
    monkeypatch.setattr(layers, "_RANKS", 2)
    monkeypatch.syspath_prepend(Path(__file__).parents[2])

    def check(options):
        ran = cli(f"check -j 1 {options}")
        return ran, json.loads(Path("dnnbackend-check.json").read_text())

    return check


def test_every_layer_is_a_valid_command():
    assert all(parse_command(layers.command_of(name, 2)).jobs for name in layers.LAYERS)


def test_it_times_layers_runs_the_suite_and_writes_one_file(support, check, monkeypatch):
    monkeypatch.setenv("MIOPEN_LOG_LEVEL", "3")
    monkeypatch.setenv("SECRET_TOKEN", "hunter2")
    ran, report = check(f"--backend {support.name}")
    assert (ran.status, report["verdict"], report["not_run"]) == (0, "passed", []), ran.out
    assert os.listdir() == ["dnnbackend-check.json"]
    assert report["backend"]["library"] == support.version
    assert ("timings are meaningless" in ran.out) == support.device.is_simulated
    assert [(row["name"], row["rank"]) for row in report["layers"]] == [
        *((name, 0) for name in NAMES),
        ("ResNet 1x1", 1),
    ]
    assert all(row["status"] == "verified" and row["kernel_seconds"] for row in report["layers"])
    results = report["conformance"]["results"]
    assert [each["operation"] for each in results if each["passed"]] == [
        "activate",
        "bias_add",
        "pad",
    ]
    assert report["host"]["variables"]["MIOPEN_LOG_LEVEL"] == "3"
    assert "hunter2" not in json.dumps(report)


def test_it_goes_on_after_a_crash(check):
    ran, report = check(f"--backend {HERE}:CrashesAtWork")
    assert (ran.status, report["verdict"]) == (1, "failed")
    assert [row["status"] for row in report["layers"]] == ["crashed", "verified", "verified"]
    assert [each.partition(":")[0] for each in report["failures"]] == [NAMES[0], "activate-float32"]
    assert all("SIGSEGV" in each for each in report["failures"])
    assert report["conformance"]["passed"]
    assert "goodbye" in report["stderr"]
    assert "in activation_runners" in report["stderr"]


@pytest.mark.parametrize(
    ("backend", "cause"), [(f"{HERE}:CrashesAtOnce", "SIGABRT"), ("absent:Backend", "absent")]
)
def test_a_backend_that_does_not_open_still_gets_its_file(check, backend, cause):
    ran, report = check(f"--backend {backend}")
    assert (ran.status, report["verdict"], report["backend"]) == (1, "failed", None)
    assert cause in report["failures"][0]
    assert cause in ran.out


@pytest.mark.slow
def test_it_goes_on_after_a_hang(check, monkeypatch):
    monkeypatch.setattr(layers, "_TIMEOUT_SECONDS", 4)
    monkeypatch.setattr(suite, "select", list)
    ran, report = check(f"--backend {HERE}:Hangs")
    assert (ran.status, report["verdict"]) == (1, "failed")
    assert [row["status"] for row in report["layers"]] == ["hung", "verified", "verified"]


def test_a_signal_to_end_leaves_the_report_so_far(check):
    ran, report = check(f"--backend {HERE}:EndsItsParent")
    assert (ran.status, report["verdict"]) == (130, "incomplete")
    assert [row["name"] for row in report["layers"]] == NAMES[:1]


def test_the_report_says_why_auto_passed_a_backend_over(check, monkeypatch):
    monkeypatch.setenv("DNNBACKEND_MIOPEN_LIBRARY", "/no/such/library")
    ran, report = check("--backend auto --minutes 0.01")
    assert "rocm: not usable" in ran.out
    assert "/no/such/library" in report["backend"]["passed_over"]["rocm"]


def test_what_the_time_left_out_is_no_pass(check):
    ran, report = check("--backend reference --minutes 0.01")
    assert (ran.status, report["verdict"]) == (1, "incomplete")
    assert "pad-float16" in report["not_run"]
    assert "Not run:" in ran.out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--backend rcom", "rocm"),
        ("--minutes 0", "--minutes"),
        ("--json -", "needs a file"),
        ("--json no/where.json", "write"),
    ],
)
def test_bad_arguments_are_refused_at_once(cli, options, words):
    ran = cli(f"check {options}")
    assert (ran.status, ran.out) == (2, "")
    assert words in ran.err


@pytest.mark.backend("rocm")
def test_it_times_miopens_softmax_beside_our_kernel(support):
    rows = [layers._measure(support, ("Classifier softmax", rank), print) for rank in range(2)]
    assert [(row["algorithm"], row["status"]) for row in rows] == [
        ("kernel", "verified"),
        ("miopen", "verified"),
    ]
