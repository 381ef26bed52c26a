"""Finds one ROCm install, and takes MIOpen, rocBLAS, HIP and hipRTC from it.

A process can use only one HIP runtime. So where PyTorch brings its own, that one must be ours too,
whether PyTorch is imported before us or after.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import re
import warnings
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from dnnbackend.binding import Library
from dnnbackend.errors import LibraryError
from dnnbackend.gpu.loading import load_first, loaded_path
from dnnbackend.rocm import api, hip_python, rocblas_api

OVERRIDE = "DNNBACKEND_MIOPEN_LIBRARY"
OLDEST_MIOPEN = (3, 4)
OLDEST_ROCM = (6, 4)

_SONAME = "libMIOpen.so.1"
_HIP = "libamdhip64.so"
_DEPENDENCIES = {"HIP": "hipMalloc", "hipRTC": "hiprtcVersion", "rocBLAS": "rocblas_create_handle"}
_ADVICE = (
    "Install ROCm 6.4 or later with MIOpen (AMD's package miopen-hip), and set ROCM_PATH if it is "
    f"not in /opt/rocm, or set {OVERRIDE} to the path of {_SONAME}. PyTorch for ROCm brings its "
    "own, which must be as new: that is PyTorch 2.8 or later."
)


@attrs.frozen
class Rocm:
    miopen: Library
    miopen_version: tuple[int, ...]
    rocblas: Library
    rocblas_version: tuple[int, ...]
    hip: Any  # these two are hip-python's modules
    hiprtc: Any


def _error(statuses: type[IntEnum], function: str, status: int) -> LibraryError:
    known = status in set(statuses)
    return LibraryError(function, status, statuses(status).name.lower() if known else "")


# The places to look in


def _in_prefix(prefix: str | None) -> str:
    if not prefix:
        raise OSError("not set")
    return os.path.join(prefix, "lib", _SONAME)


def _in_wheels() -> str:
    return str(importlib.import_module("rocm_sdk").find_libraries("miopen")[0])


def _in_folder(folder: Path) -> str:
    if (path := min(folder.glob("libMIOpen.so*"), default=None)) is None:
        raise OSError(f"no libMIOpen.so in {folder}")
    return str(path)


def _pytorch_folder() -> Path | None:
    """PyTorch's folder, if it bundles its own HIP. This does not import PyTorch."""
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec("torch")) and spec.origin:
            folder = Path(spec.origin).parent
            return folder if any(folder.glob(f"lib/{_HIP}*")) else None
    return None


def _in_pytorch() -> str:
    if (folder := _pytorch_folder()) is None:
        raise OSError("none for ROCm is installed")
    # A library cannot be unloaded, so check its version in version.py before loading it.
    record = re.search(r"^hip\b.*?(\d+)\.(\d+)", (folder / "version.py").read_text(), re.MULTILINE)
    if record and tuple(map(int, record.groups())) < OLDEST_ROCM:
        raise OSError(f"{folder} has ROCm {record[1]}.{record[2]}, from before 6.4")
    return _in_folder(folder / "lib")


# Loading


def _address(dll: ctypes.CDLL, symbol: str) -> int | None:
    return ctypes.cast(dll[symbol], ctypes.c_void_p).value


def _load_miopen(loaded_hip: str | None, path: str) -> tuple[Library, tuple[int, ...]]:
    miopen = Library(ctypes.CDLL(path), api.SIGNATURES, partial(_error, api.Status))
    parts = [ctypes.c_size_t() for _ in range(3)]
    miopen.miopenGetVersion(*parts)
    version = tuple(part.value for part in parts)
    if version < OLDEST_MIOPEN:
        raise OSError(f"{path} is MIOpen {'.'.join(map(str, version))}, from before ROCm 6.4")
    # A symbol is also looked up in a library's dependencies, so MIOpen's handle finds these too.
    for name, symbol in _DEPENDENCIES.items():
        if not miopen.has(symbol):
            raise OSError(f"{path} is not linked to {name}")
    ours = _address(miopen.dll, "hipMalloc")
    if loaded_hip and _address(ctypes.CDLL(loaded_hip), "hipMalloc") != ours:
        raise OSError(f"{path} uses another HIP runtime than this process's, {loaded_hip}")
    return miopen, version


def _rocblas_version(rocblas: Library) -> tuple[int, ...]:
    text = ctypes.create_string_buffer(256)
    rocblas.rocblas_get_version_string(text, len(text))
    return tuple(map(int, text.value.split(b".")[:2]))


def _warn_if_pytorch_has_another_hip() -> None:
    folder, ours = _pytorch_folder(), Path(loaded_path(_HIP))
    if folder and not any(map(ours.samefile, folder.glob(f"lib/{_HIP}*"))):
        warnings.warn(
            f"this process uses {ours}, so it must not import PyTorch, which has its own HIP in "
            f"{folder}. To use both, install PyTorch 2.8 or later and leave {OVERRIDE} unset",
            RuntimeWarning,
            stacklevel=2,
        )


@functools.cache
def load() -> Rocm:
    """Loads ROCm, once per process, or raises `BackendUnavailableError`."""
    loaded_hip = None
    with contextlib.suppress(OSError):
        loaded_hip = loaded_path(_HIP)
    places = [
        ("beside this process's HIP", lambda: _in_folder(Path(loaded_path(_HIP)).parent)),
        ("PyTorch", _in_pytorch),
        ("the rocm_sdk wheels", _in_wheels),
        ("ROCM_PATH", lambda: _in_prefix(os.environ.get("ROCM_PATH"))),
        ("the system loader", lambda: _SONAME),
        ("/opt/rocm", lambda: _in_prefix("/opt/rocm")),
    ]
    load_one = partial(_load_miopen, loaded_hip)
    miopen, version = load_first("MIOpen", "libMIOpen.so", OVERRIDE, places, load_one, _ADVICE)
    rocblas = Library(miopen.dll, rocblas_api.SIGNATURES, partial(_error, rocblas_api.Status))
    hip, hiprtc = hip_python.bound_to(miopen.dll._name)
    _warn_if_pytorch_has_another_hip()
    return Rocm(miopen, version, rocblas, _rocblas_version(rocblas), hip, hiprtc)
