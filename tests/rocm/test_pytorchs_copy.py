"""A process that also holds PyTorch's own HIP. The package here is laid out like its wheels."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from dnnbackend.rocm.install import OVERRIDE
from tests.hipsim.install.system import CLANG
from tests.rocm.helpers import needs_simulator, output_of

pytestmark = [pytest.mark.backend("rocm"), needs_simulator]

IMPORT = "import torch\n"
OPEN = """
import warnings, numpy, dnnbackend as dnn
warnings.showwarning = lambda message, *origin: print("warning:", message)
try:
    support = dnn.get_backend("rocm", config=dnn.Config())
except dnn.BackendUnavailableError as error:
    raise SystemExit(print(error))
"""
USE = """
x = support.device.to_device(numpy.ones((1, 2, 3, 3), "float32"))
print(support.activate(support.convolve(x, x, dnn.ConvolutionDescriptor()), "elu").numpy().item())
print(*{line.split()[-1] for line in open("/proc/self/maps") if "/libamdhip64" in line})
"""


@pytest.fixture
def torch(tmp_path):
    """It names HIP without a version, and its libraries look in their own folder first."""
    system, package = Path(os.environ["ROCM_PATH"]), tmp_path / "torch"
    shutil.copytree(system / "lib", package / "lib", symlinks=True)
    (package / "libexec").symlink_to(system / "libexec")

    def link(name, needed):
        empty = [CLANG, "-shared", "-x", "c", os.devnull, "-o"]
        for each in needed:
            subprocess.run([*empty, tmp_path / each, f"-Wl,-soname,{each}"], check=True)
        flags = ["-Wl,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN", f"-L{tmp_path}"]
        flags += [f"-l:{each}" for each in needed]
        (package / "lib" / name).unlink(missing_ok=True)
        subprocess.run([*empty, package / "lib" / name, *flags], check=True)

    link("libMIOpen.so", [each.name for each in package.glob("lib/*.so.*")])
    link("libtorch_hip.so", ["libamdhip64.so"])
    loader = "import ctypes\nctypes.CDLL(__path__[0] + '/lib/libtorch_hip.so')\n"
    (package / "__init__.py").write_text(loader)
    (package / "version.py").write_text("hip: Optional[str] = '7.0.51831-7c9236b16'\n")
    return package


def beside(torch, code, **variables):
    path = os.pathsep.join([str(torch.parent), os.environ.get("PYTHONPATH", "")])
    return output_of(code, PYTHONPATH=path, **variables)


@pytest.mark.parametrize("code", [IMPORT + OPEN, OPEN + IMPORT], ids=["before", "after"])
def test_both_use_pytorchs_runtime_in_either_order(torch, code):
    result, runtimes = beside(torch, code + USE).splitlines()
    assert result == "18.0"
    assert [Path(each).parent for each in runtimes.split()] == [torch / "lib"]


def test_a_pytorch_that_is_too_old_is_left_alone_with_a_warning(torch):
    (torch / "version.py").write_text("hip = '6.2.41133-dd7f95766'\n")
    warning, result, runtimes = beside(torch, OPEN + USE).splitlines()
    assert f"must not import PyTorch, which has its own HIP in {torch}" in warning
    assert result == "18.0"
    assert str(torch) not in runtimes


def test_another_runtime_than_the_processs_is_refused(torch, tmp_path):
    """Another release of HIP has another name, so the loader would take both."""
    [runtime] = torch.glob("lib/libamdhip64.so.*")
    name = runtime.name.encode()
    runtime.write_bytes(runtime.read_bytes().replace(name + b"\0", name[:-1] + b"5\0"))
    message = beside(torch, IMPORT + OPEN, **{OVERRIDE: "libMIOpen.so.1"})
    assert f"uses another HIP runtime than this process's, {runtime}" in message
