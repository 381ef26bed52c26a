"""The `run` command and the set-up behind it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .install import build, debian, system, targets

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
    homes = Path(os.environ["HIPSIM_HOME"]), home
    shutil.copytree(*(build.debs_folder(each, targets.chosen_release()) for each in homes))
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
    packages = debian.packages_to_fetch(targets.RELEASES["6.4"], record)
    assert packages[-1] == "libboost-atomic1.99.0"
    assert "libc6" not in packages


def test_a_release_is_found_in_whichever_suite_has_it():
    def listing(**versions):
        return "".join(
            f"libmiopen1 | {version} | http://mirror/debian {suite}/main amd64 Packages\n"
            for suite, version in versions.items()
        )

    new, old = targets.RELEASES["7.2"], targets.RELEASES["6.4"]
    today = listing(experimental="7.2.4+dfsg-1", sid="6.4.3+dfsg-1+b1")
    assert [debian.suite_with(each, today) for each in (new, old)] == ["experimental", "sid"]
    later = listing(experimental="7.20.0-1", sid="7.2.4+dfsg-2")
    assert debian.suite_with(new, later) == "sid"
    with pytest.raises(debian.ReleaseGoneError, match=r"no MIOpen 6\.4.*7\.2\.4\+dfsg-2 in sid"):
        debian.suite_with(old, later)


@pytest.mark.parametrize("variable", ["HIPSIM_ROCM", "HIPSIM_ARCH"])
def test_an_unknown_target_is_refused(variable):
    environment = os.environ | {variable: "5.7"}
    result = subprocess.run([HERE / "run", "true"], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"{variable} cannot be '5.7'; choose from" in result.stderr


@pytest.mark.parametrize("architecture", targets.ARCHITECTURES)
def test_each_architecture_has_its_name_and_its_wave(architecture):
    code = """
import struct, dnnbackend as dnn
device = dnn.get_backend("rocm").device
y = device.empty((1,))
source = 'struct A { float* y; }; extern "C" __global__ void wave(A a) { *a.y = warpSize; }'
device.kernel(source, "wave")(1, 1, struct.pack("Q", y.pointer), device.default_stream.handle)
print(device.architecture.partition(":")[0], y.numpy().item())
"""
    environment = os.environ | {"HIPSIM_ARCH": architecture}
    output = subprocess.check_output([HERE / "run", sys.executable, "-c", code], env=environment)
    wave = 64.0 if architecture.startswith("gfx9") else 32.0
    assert output.decode() == f"{architecture} {wave}\n"
