"""Finds one ROCm install, and takes MIOpen, HIP and hipRTC from it."""

import ctypes
import functools
import importlib
import os
from typing import Any

import attrs

from dnnbackend.errors import BackendUnavailableError, LibraryError
from dnnbackend.gpu.library import Library
from dnnbackend.gpu.loading import load_first, loaded_path
from dnnbackend.rocm import api
from dnnbackend.rocm.alias import alias

OVERRIDE = "DNNBACKEND_MIOPEN_LIBRARY"
OLDEST_MIOPEN = (3, 4)  # that of ROCm 6.4

_SONAME = "libMIOpen.so.1"
_OPENED_BY_HIP_PYTHON = {"libamdhip64.so": "hipMalloc", "libhiprtc.so": "hiprtcCreateProgram"}
_LIBRARY_ADVICE = (
    "Install ROCm 6.4 or 7 with MIOpen (AMD's package miopen-hip), and set ROCM_PATH if it is not "
    f"in /opt/rocm, or set {OVERRIDE} to the path of {_SONAME}."
)
_BINDING_ADVICE = 'Install it with `pip install ".[rocm]"` in a clone of dnnbackend.'


@attrs.frozen
class Rocm:
    miopen: Library
    miopen_version: tuple[int, ...]
    hip: Any  # these two are hip-python's modules
    hiprtc: Any


def _error(function: str, status: int) -> LibraryError:
    known = status in set(api.Status)
    return LibraryError(function, status, api.Status(status).name.lower() if known else "")


def _in_prefix(prefix: str | None) -> str:
    if not prefix:
        raise OSError("not set")
    return os.path.join(prefix, "lib", _SONAME)


def _in_wheels() -> str:
    return str(importlib.import_module("rocm_sdk").find_libraries("miopen")[0])


def _address(dll: ctypes.CDLL, symbol: str) -> int | None:
    return ctypes.cast(dll[symbol], ctypes.c_void_p).value


def _load_miopen(path: str) -> tuple[Library, tuple[int, ...]]:
    miopen = Library(ctypes.CDLL(path), api.SIGNATURES, _error)
    parts = [ctypes.c_size_t() for _ in range(3)]
    miopen.miopenGetVersion(*parts)
    version = tuple(part.value for part in parts)
    if version < OLDEST_MIOPEN:
        raise OSError(f"{path} is MIOpen {'.'.join(map(str, version))}, from before ROCm 6.4")
    # A symbol is also looked up in a library's dependencies, so MIOpen leads to its own runtime.
    for name, symbol in _OPENED_BY_HIP_PYTHON.items():
        if not miopen.has(symbol):
            raise OSError(f"{path} is not linked to {name}")
        alias(name, path)
    if _address(ctypes.CDLL("libamdhip64.so"), "hipMalloc") != _address(miopen.dll, "hipMalloc"):
        raise OSError(f"{path} uses another HIP runtime than the one this process has loaded")
    return miopen, version


@functools.cache
def load() -> Rocm:
    """The process's one install, or `BackendUnavailableError`."""
    places = [
        ("this process", lambda: loaded_path("libMIOpen.so")),
        ("the rocm_sdk wheels", _in_wheels),
        ("ROCM_PATH", lambda: _in_prefix(os.environ.get("ROCM_PATH"))),
        ("the system loader", lambda: _SONAME),
        ("/opt/rocm", lambda: _in_prefix("/opt/rocm")),
    ]
    miopen, version = load_first("MIOpen", OVERRIDE, places, _load_miopen, _LIBRARY_ADVICE)
    try:
        from hip import hip, hiprtc
    except ImportError as error:
        message = f"cannot import hip-python: {error}. {_BINDING_ADVICE}"
        raise BackendUnavailableError(message) from error
    return Rocm(miopen, version, hip, hiprtc)
