"""The `run` command and the set-up behind it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .install import debian, system

HERE = Path(__file__).parent


def test_a_grandchild_process_finds_miopen_and_the_device(tmp_path):
    script = tmp_path / "script"
    script.write_text(f"""#!{sys.executable}
import ctypes
assert ctypes.CDLL("libMIOpen.so.1").miopenCreate(ctypes.byref(ctypes.c_void_p())) == 0
name = ctypes.create_string_buffer(64)
ctypes.CDLL("libamdhip64.so").hipDeviceGetName(name, 64, 0)
print(name.value.decode())
""")
    script.chmod(0o755)
    command = [HERE / "run", "bash", "-c", '"$0"; exit 3', script]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr, result.returncode) == ("hipsim (simulated)\n", "", 3)


def test_set_up_survives_interruption_races_and_changed_sources(tmp_path):
    home, copy = tmp_path / "the home", shutil.copytree(HERE, tmp_path / "hipsim")
    debs = f"debs-{debian.MIOPEN_RELEASE}"
    shutil.copytree(Path(os.environ["HIPSIM_HOME"], debs), home / debs)
    (home / "staging/bin").mkdir(parents=True)  # as an interrupted build leaves it

    def start():
        command, environment = [copy / "run", "printenv", "ROCM_PATH"], {"HIPSIM_HOME": str(home)}
        return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE)

    def prefix(process):
        output = process.communicate()[0]
        assert process.returncode == 0
        return Path(output.decode().strip())

    first, second = map(prefix, [start(), start()])
    assert first == second
    with (copy / "runtime/device.c").open("a") as source:
        source.write("// changed\n")
    assert prefix(start()) != first
    for name in ("lib/libhiprtc.so", "include/miopen/miopen.h", "bin/MIOpenDriver"):
        assert (first / name).exists()


def test_missing_packages_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(system.SetupError, match="apt-get install clang-19"):
        system.check_machine()


def test_packages_follow_debians_record():
    record = "Version: 6.4.9-1\nDepends: libc6 (>= 2.38), libboost-atomic1.99.0 (>= 1.99.0)\n"
    assert debian.packages_to_fetch(record)[-1] == "libboost-atomic1.99.0"
    with pytest.raises(system.SetupError, match=r"offers MIOpen 7\.2\.4"):
        debian.packages_to_fetch(record.replace("6.4.9", "7.2.4"))
