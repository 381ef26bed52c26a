"""Every sample in the manual runs. docs/contributing.md says how to write one."""

import fnmatch
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
import warnings

import pytest

import dnnbackend as dnn
from dnnbackend.conformance import ConformanceSuite
from dnnbackend.conformance.deviations import read_deviations
from dnnbackend.planning import tuning_store
from dnnbackend.planning.tuning_record import TuningRecord
from dnnbackend.support import catalogue
from tests.frameworks import TORCHRUN
from tests.project.manual import PAGES, ROOT, commands, name_of, samples

# The commands that this file does not run, as patterns, and why.
NOT_RUN_HERE = {
    "*benchmarks[/.]*": "a measurement takes minutes, and most need a GPU",
    "*--backend cuda*": "it needs an NVIDIA GPU",
    "*-m pytest*": "it is this suite, which .ci/run runs on the CPU and on the simulator",
    ".ci/run": "it runs this suite",
    "apt-get install clang-19": ".ci/run does it",
    "pip install *": ".ci/installs installs a wheel, a git URL and the plug-in; .ci/run the rest",
    "*examples/resnet50.py*": "test_examples.py runs it on each backend",
    "*examples/transcribe.py*": "test_transcribe.py runs it",
    "./run examples/train_ocr.py --backend reference": "test_examples.py runs it",
    "tests/hipsim/run MIOpenDriver *": "tests/hipsim/test_miopen_driver.py runs the driver",
    "dnnbackend conform --backend reference": "it takes 30 s, so .ci/installs runs it",
    "dnnbackend check*": "it takes minutes, so tests/cli/test_check.py runs a part of it",
    "DNNBACKEND_BACKEND=fft dnnbackend conform -k convolve-": ".ci/installs runs it",
    "dnnbackend conform -k cumsum --require cumsum": ".ci/installs runs it",
}
SLOW_COMMANDS = {"command-line", "configuration", "conformance"}  # 7 s a page
NEEDS = {
    ("README", "python"): "torch",
    ("integrating", "python"): "torch",
    ("torch-compile", "python"): "torch",
    ("command-line", "sh"): "sklearn",
    ("configuration", "sh"): "torch",
}


def commands_to_run(page):
    return [
        command
        for command in commands(page)
        if not any(fnmatch.fnmatchcase(command, pattern) for pattern in NOT_RUN_HERE)
    ]


def pages_with(find):
    return pytest.mark.parametrize("page", list(filter(find, PAGES)), ids=name_of)


def each_sample(language):
    found = {
        f"{name_of(page)}:{sample.line}": sample
        for page in PAGES
        for sample in samples(page, language)
    }
    return pytest.mark.parametrize("sample", found.values(), ids=list(found))


@pytest.fixture(autouse=True)
def _a_new_user(tmp_path, monkeypatch, own_registries):
    """An empty folder, and nothing registered or tuned."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(catalogue, "registered", {})
    monkeypatch.setattr(tuning_store, "default_folder", lambda: tmp_path / "store")
    monkeypatch.setenv("DNNBACKEND_TUNING_DIR", str(tmp_path / "store"))
    monkeypatch.setenv("DNNBACKEND_BACKEND", "reference")


def require_packages(page, language):
    if package := NEEDS.get((name_of(page), language)):
        pytest.importorskip(package, reason=f"the samples of {page.name} need {package}")


def test_no_sample_is_in_a_language_that_goes_untested():
    languages = {sample.language for page in PAGES for sample in samples(page)}
    assert languages == {"python", "sh", "toml", "json"}


def test_every_exemption_is_for_a_command_in_the_manual():
    everything = [command for page in PAGES for command in commands(page)]
    assert [each for each in NOT_RUN_HERE if not fnmatch.filter(everything, each)] == []


@pages_with(lambda page: samples(page, "python"))
def test_python(page, support, monkeypatch, capsys):
    require_packages(page, "python")
    monkeypatch.setenv("DNNBACKEND_BACKEND", support.name)
    namespace = {"__name__": "sample"}
    for sample in samples(page, "python"):
        exec(compile("\n" * sample.line + sample.code, page, "exec"), namespace)
        printed = capsys.readouterr().out.splitlines()
        if promised := re.findall(r"^print\(.*\) +# (.*)", sample.code, re.M):
            assert printed == promised

    for name, test in namespace.items():  # a sample that is a test has only been defined so far
        if name.startswith("test_"):
            test()
        elif name.startswith("Test"):
            assert issubclass(test, ConformanceSuite)
            test().test_conforms(dnn.get_backend(test.backend), "slice", "float32")


@pages_with(commands_to_run)
def test_shell(page, tmp_path):
    if name_of(page) in SLOW_COMMANDS and not os.environ.get("SLOW_SAMPLES"):
        pytest.skip("it is slow; SLOW_SAMPLES=1 runs it, as .ci/run does")
    require_packages(page, "sh")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for sample in samples(page):
        if named := re.match(r"# (\w+\.(?:py|toml))\n", sample.code):
            (tmp_path / named[1]).write_text(sample.code)
    python = shlex.quote(sys.executable)
    programs = f'python() {{ {python} "$@"; }}; dnnbackend() {{ python -P -m dnnbackend "$@"; }}'
    programs += f'; torchrun() {{ python {TORCHRUN} "$@"; }}'
    for command in commands_to_run(page):
        result = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", f"{programs}; {command}"],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"


@each_sample("toml")
def test_toml(sample, tmp_path, monkeypatch):
    path, table = tmp_path / "dnnbackend.toml", tomllib.loads(sample.code)
    path.write_text(sample.code)
    if "project" in table:
        assert any(sample.code in each.read_text() for each in ROOT.glob("examples/*/*.toml"))
    elif "deviation" in table:
        reasons = [each.reason for each in read_deviations(path)]
        assert reasons == [each["reason"] for each in table["deviation"]]
    else:
        monkeypatch.delenv("DNNBACKEND_BACKEND")
        monkeypatch.delenv("DNNBACKEND_TUNING_DIR")
        config, defaults = dnn.Config.load(), dnn.Config()
        with warnings.catch_warnings(action="ignore"):  # of GPUs that this machine lacks
            assert dnn.get_backend().config.rules == config.rules
        assert [key for key in table if getattr(config, key) == getattr(defaults, key)] == []


@each_sample("json")
def test_json_is_a_tuning_record(sample):
    document = json.loads(sample.code)
    assert document.items() <= TuningRecord.from_json(document).to_json().items()
