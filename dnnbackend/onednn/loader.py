"""Finds oneDNN: the copy that the user names, or else Intel's wheel. No other place is tried."""

import ctypes
import functools
import importlib.metadata
import os

from dnnbackend import BackendUnavailableError
from dnnbackend.onednn.api import OneDnn, query
from dnnbackend.onednn.enums import Runtime
from dnnbackend.onednn.threads import watch_forks

OVERRIDE = "DNNBACKEND_ONEDNN_LIBRARY"

_WHEEL, _FILE_NAME = "onednn-cpu-gomp", "libdnnl.so.3"
_OLDEST = 3, 2
_ADVICE = (
    'To install it on x86-64 Linux, run `pip install ".[onednn]"` in a clone of dnnbackend. '
    f"To use another copy, set {OVERRIDE} to its {_FILE_NAME}."
)
_OPENMP_ADVICE = "It needs GNU OpenMP: the system's package libgomp1, or libgomp."


@functools.cache
def _wheel_path() -> str | None:
    try:
        files = importlib.metadata.files(_WHEEL) or ()
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((os.path.normpath(f.locate()) for f in files if f.name == _FILE_NAME), None)


def library_path() -> str | None:
    return os.environ.get(OVERRIDE) or _wheel_path()


def version_of(dll: ctypes.CDLL) -> str:
    version = query(dll, "dnnl_version")().contents
    return f"{version.major}.{version.minor}.{version.patch}"


@functools.cache
def _open(path: str) -> OneDnn:
    watch_forks()  # before the library loads OpenMP
    dll = ctypes.CDLL(path)
    if not hasattr(dll, "dnnl_version"):
        raise OSError(f"{path} is not oneDNN")
    version = query(dll, "dnnl_version")().contents
    if not _OLDEST <= (version.major, version.minor) < (4, 0):
        raise OSError(f"{path} is oneDNN {version_of(dll)}, not 3.2 or a later 3.x")
    if version.cpu_runtime not in set(Runtime):
        raise OSError(f"{path} was built for SYCL or a thread pool, not for OpenMP or TBB")
    return OneDnn(dll)


def load_onednn() -> OneDnn:
    if (path := library_path()) is None:
        cause = f"{OVERRIDE} is not set, and {_WHEEL} is not installed"
        raise BackendUnavailableError(f"cannot load oneDNN: {cause}\n{_ADVICE}")
    try:
        return _open(path)
    except OSError as error:
        source = OVERRIDE if os.environ.get(OVERRIDE) else _WHEEL
        advice = _OPENMP_ADVICE if "libgomp" in str(error) else _ADVICE
        message = f"cannot load oneDNN from {source}: {error}\n{advice}"
        raise BackendUnavailableError(message) from error


if library_path():  # `auto` imports this on every machine, and should leave the others' forks alone
    watch_forks()
