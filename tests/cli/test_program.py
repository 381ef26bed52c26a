"""Help, `info`, and the ways in which the process ends."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dnnbackend import BackendUnavailableError
from dnnbackend.cuda.device import CudaDevice
from dnnbackend.driver.parsing import FAMILIES

ROOT = Path(__file__).parents[2]


def process(words, **options):
    command = [sys.executable, "-m", "dnnbackend", *words.split()]
    return subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, check=False, **options)


@pytest.mark.parametrize("name", ["info", "replay", "tune", "tuning", "conform"])
def test_each_subcommand_has_help(cli, name):
    ran = cli(f"{name} --help")
    assert ran.status == 0
    assert ran.out.startswith(f"usage: dnnbackend {name}")
    assert name in cli("--help").out
    assert cli(f"help {name}").out == ran.out


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: next(iter(family.bases)))
def test_an_operations_help_has_every_flag(cli, family):
    base = next(iter(family.bases))
    text = "".join(cli(f"{base} -h").out.split())
    assert [flag.long for flag in family.flags if f"--{flag.long}" not in text] == []
    assert base in cli("--help").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "usage"),
        ("repaly x", "did you mean 'replay'"),
        ("dropout -n 1", "outside dnnbackend's interface"),
        ("MIOpenDriver", "there is no command"),
        ("conv --backend", "--backend needs a name"),
        ("conv --backend reference --backend reference", "twice"),
        ("conv --backend no.such:Class", "cannot import"),
        ("info extra", "unrecognized arguments"),
        ("tuning", "required"),
    ],
)
def test_usage_errors(cli, words, message):
    ran = cli(words)
    assert (ran.status, ran.out) == (2, "")
    assert message in ran.err


def test_info_gives_each_settings_source(cli, tmp_path):
    (tmp_path / "dnnbackend.toml").write_text("deterministic = true\n")
    settings = cli("info --json").json["configuration"]
    assert settings["deterministic"] == {"value": True, "source": str(tmp_path / "dnnbackend.toml")}
    assert settings["backend"]["source"] == "the variable DNNBACKEND_BACKEND"
    assert settings["device"] == {"value": 0, "source": "default"}


def test_info_shows_the_kernel_cache(cli, tmp_path, monkeypatch):
    (file := tmp_path / "etc/site.toml").parent.mkdir()
    file.write_text("kernel_cache_dir = kernels\n")
    monkeypatch.setenv("DNNBACKEND_CONFIG", str(file))
    assert cli("info --json").json["kernel_cache"] == str(tmp_path / "etc/kernels")
    monkeypatch.setenv("DNNBACKEND_KERNEL_CACHE", "off")
    assert "kernel cache: off" in cli("info").out


def test_info_describes_each_backend(support, cli):
    backends = {each["name"]: each for each in cli("info --json").json["backends"]}
    assert backends[support.name]["library"] == support.version
    assert backends[support.name]["devices"][0] == support.device.name
    assert os.path.exists(backends[support.name]["paths"][0])
    assert all(each["usable"] or each["reason"] for each in backends.values())
    assert f"{support.name}: usable, {support.version}" in cli("info").out


def test_without_nvidias_driver_the_slow_bindings_are_not_imported(monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr("dnnbackend.gpu.device._opened", {})
    monkeypatch.setattr("dnnbackend.cuda.device._DRIVER", "libcuda_absent.so.1")
    monkeypatch.setattr("dnnbackend.cuda.device._binding", pytest.fail)
    with pytest.raises(BackendUnavailableError, match=r"found no cuda GPU.*nvidia-smi"):
        CudaDevice.open(0)


def test_a_backend_in_the_working_directory_is_found(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    (tmp_path / "beside_us.py").write_text("from dnnbackend.reference import ReferenceSupport as S")
    assert cli("conv -n 1 -F 1 -i 1 --backend beside_us:S").status == 0


def test_standard_input():
    line = "lrn -n 1 -F 1".encode("utf-16")
    ran = process("replay - --dry-run", input=line, stdout=subprocess.PIPE)
    assert (ran.returncode, ran.stderr) == (0, b"")
    assert b"1 distinct problem" in ran.stdout


def test_a_broken_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    ran = process("conv --help", stdout=writer)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (141, b"")
