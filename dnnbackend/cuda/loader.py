"""Finds cuDNN, in the order that NVIDIA's cuda-pathfinder uses."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from dnnbackend.cuda.bindings import Cudnn
from dnnbackend.gpu.loading import load_first

OVERRIDE = "DNNBACKEND_CUDNN_LIBRARY"
INSTALL_ADVICE = 'To install it, run `pip install ".[cuda]"` in a clone of dnnbackend.'

_FILE_NAME = "libcudnn.so.9"
_OLDEST = (9, 12, 0)  # the first for CUDA 13


def _first_in(folders: Iterable[Path], where: str) -> str:
    for folder in folders:
        if (folder / _FILE_NAME).is_file():
            return str(folder / _FILE_NAME)
    raise OSError(f"no {_FILE_NAME} in {where}")


def wheel_path() -> str:
    return _first_in((Path(entry, "nvidia/cudnn/lib") for entry in sys.path), "site-packages")


def _under(variable: str) -> str:
    if not (root := os.environ.get(variable)):
        raise OSError("not set")
    return _first_in([Path(root, "lib"), Path(root, "lib64")], f"lib or lib64 of {root}")


@functools.cache
def _open(path: str) -> Cudnn:
    cudnn = Cudnn(ctypes.CDLL(path))
    if not _OLDEST <= cudnn.version < (10,):
        raise OSError(f"{path} is cuDNN {cudnn.version}, not {_OLDEST} or a later 9.x")
    return cudnn


def load_cudnn() -> Cudnn:
    places: list[tuple[str, Callable[[], str]]] = [
        ("the nvidia-cudnn-cu13 wheel", wheel_path),
        ("CONDA_PREFIX", partial(_under, "CONDA_PREFIX")),
        ("the system loader", lambda: _FILE_NAME),
        *[(name, partial(_under, name)) for name in ("CUDNN_PATH", "CUDA_PATH", "CUDA_HOME")],
    ]
    advice = (
        f"{INSTALL_ADVICE} To use another copy, set {OVERRIDE} to its {_FILE_NAME}. PyTorch brings "
        "its own, which must be as new: that is PyTorch 2.9 or later, for CUDA 13."
    )
    return load_first("cuDNN 9", _FILE_NAME, OVERRIDE, places, _open, advice)
