"""Finding ROCm, in new processes."""

import os
import shutil

import pytest

from dnnbackend.gpu.loading import loaded_path
from dnnbackend.rocm.install import OVERRIDE
from tests.rocm.helpers import needs_simulator, output_of

OPEN = """
import dnnbackend as dnn
try:
    support = dnn.get_backend("rocm", config=dnn.Config())
    print(support.version, support.activate(support.device.to_device([-1.0, 2]), "relu").numpy())
except dnn.BackendUnavailableError as error:
    print(error)
"""


def test_importing_needs_no_binding_and_loads_no_library():
    maps = output_of(
        "import sys; sys.modules['hip'] = None; import dnnbackend.rocm; "
        "print(open('/proc/self/maps').read())"
    )
    assert "MIOpen" not in maps
    assert "amdhip" not in maps


def test_a_bad_override_is_the_only_place_tried(tmp_path):
    message = output_of(OPEN, **{OVERRIDE: tmp_path / "absent.so"})
    assert f"{OVERRIDE}: {tmp_path}/absent.so" in message
    assert "system loader" not in message
    assert "Install ROCm" in message


def test_a_library_that_is_not_miopen_is_refused():
    assert "has no miopenGetVersion" in output_of(OPEN, **{OVERRIDE: "libm.so.6"})


def test_a_copy_in_the_process_that_will_not_do_is_not_joined_by_a_second(tmp_path):
    held = shutil.copy(loaded_path("libm.so"), tmp_path / "libMIOpen.so")
    message = output_of(f"import ctypes; ctypes.CDLL({str(held)!r})" + OPEN)
    assert "this process, which cannot take a second copy" in message
    assert "PyTorch 2.8" in message
    assert "system loader" not in message


def test_an_alias_opens_its_target():
    code = """
import ctypes
from dnnbackend.rocm.alias import alias
alias("libfirst.so", "libm.so.6"), alias("libsecond.so", "libc.so.6")
print(hasattr(ctypes.CDLL("libfirst.so"), "cos"), hasattr(ctypes.CDLL("libsecond.so"), "cos"))
"""
    assert output_of(code) == "True False\n"


@needs_simulator
@pytest.mark.backend("rocm")
class TestWithAnInstall:
    def test_every_place_is_listed_in_order(self):
        message = output_of(OPEN, ROCM_PATH=None, LD_LIBRARY_PATH=None)
        if message.startswith("MIOpen") or "found no rocm GPU" in message:
            pytest.skip("this machine has a ROCm of its own")
        places = [line.split(":")[0].strip() for line in message.splitlines() if line[0] == " "]
        assert places == [
            "this process",
            "beside this process's HIP",
            "PyTorch",
            "the rocm_sdk wheels",
            "ROCM_PATH",
            "the system loader",
            "/opt/rocm",
        ]

    def test_the_system_loader_is_enough(self, support):
        assert output_of(OPEN, ROCM_PATH=None) == f"{support.version} [0. 2.]\n"

    def test_an_install_without_unversioned_names_works(self, support, tmp_path):
        """Wheels and runtime-only packages lack the names that hip-python opens."""
        (tmp_path / "lib").mkdir()
        (tmp_path / "libexec").symlink_to(os.path.join(os.environ["ROCM_PATH"], "libexec"))
        for library in os.scandir(os.path.join(os.environ["ROCM_PATH"], "lib")):
            if not library.name.endswith(".so"):
                (tmp_path / "lib" / library.name).symlink_to(library.path)
        printed = output_of(OPEN, ROCM_PATH=tmp_path, LD_LIBRARY_PATH=tmp_path / "lib")
        assert printed == f"{support.version} [0. 2.]\n"

    def test_a_missing_binding_says_how_to_install_it(self):
        message = output_of("import sys; sys.modules['hip'] = None" + OPEN)
        assert 'pip install ".[rocm]"' in message

    def test_a_missing_gpu_says_what_to_check(self):
        message = output_of(OPEN.replace("Config()", "Config(device=7)"))
        assert "there is no rocm device 7" in message
        assert "rocminfo" in message
