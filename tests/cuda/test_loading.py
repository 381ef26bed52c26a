"""Finding the libraries, and what is said when one is missing. These need no GPU."""

import os
import subprocess
import sys

import pytest

from dnnbackend import BackendUnavailableError, LibraryError
from dnnbackend.cuda import loader
from dnnbackend.cuda.device import compile_cubin

pytestmark = pytest.mark.backend("cuda")

OPEN = """
import dnnbackend as dnn
try:
    dnn.get_backend("cuda")
except dnn.BackendUnavailableError as error:
    print(error)
"""


def output_of(program, **variables):
    command, environment = [sys.executable, "-c", program], os.environ | variables
    return subprocess.run(
        command, env=environment, text=True, capture_output=True, check=True
    ).stdout


def test_importing_loads_no_gpu_library():
    program = "import sys, dnnbackend.cuda; print(*sys.modules, open('/proc/self/maps').read())"
    loaded = output_of(program)
    assert "dnnbackend.cuda.support" in loaded
    assert "cuda.bindings" not in loaded.split()
    for name in "libcudnn", "libcuda.so", "libnvrtc":
        assert name not in loaded


def test_missing_bindings_say_how_to_install():
    said = output_of("import sys; sys.modules['cuda.bindings'] = None" + OPEN)
    assert "cannot import cuda-bindings" in said
    assert 'pip install ".[cuda]"' in said


def test_a_missing_gpu_says_what_to_check():
    pytest.importorskip("cuda.bindings")
    said = output_of(OPEN, CUDA_VISIBLE_DEVICES="")
    assert "found no cuda GPU" in said
    assert "nvidia-smi" in said


def test_a_wrong_override_is_not_passed_over(monkeypatch, tmp_path):
    monkeypatch.setenv(loader.OVERRIDE, str(tmp_path / "absent.so"))
    with pytest.raises(BackendUnavailableError, match=r"DNNBACKEND_CUDNN_LIBRARY: .*absent\.so"):
        loader.load_cudnn()


def test_a_missing_library_lists_every_place_in_order(monkeypatch, tmp_path):
    monkeypatch.delenv(loader.OVERRIDE, raising=False)
    monkeypatch.setattr(loader, "_FILE_NAME", "libcudnn_absent.so.9")
    monkeypatch.setenv("CUDNN_PATH", str(tmp_path))
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64/libcudnn_absent.so.9").write_text("not a library")
    places = "process.*wheel.*CONDA_PREFIX.*loader.*CUDNN_PATH.*lib64/lib.*CUDA_PATH.*CUDA_HOME"
    with pytest.raises(BackendUnavailableError, match=f"(?s){places}.*pip install"):
        loader.load_cudnn()


def test_nvrtc_gives_machine_code_or_the_compilers_words():
    pytest.importorskip("cuda.bindings")
    assert compile_cubin("__global__ void nothing() {}", "sm_90").startswith(b"\x7fELF")
    with pytest.raises(LibraryError, match='"missing" is undefined'):
        compile_cubin("__global__ void broken() { missing(); }", "sm_90")
