"""The environment variables that change how MIOpen and rocBLAS run our calls."""

import os
import tempfile
import warnings

from dnnbackend.errors import BackendUnavailableError

ATOMICS = "ROCBLAS_DEFAULT_ATOMICS_MODE"

_OFF = ("0", "disable", "disabled", "no", "off", "false")  # as MIOpen reads a switch
_TEMPORARY_FOLDERS = ("TMPDIR", "TMP", "TEMP", "TEMPDIR")  # C++ takes the first that is set


def _value(name: str) -> str | None:
    value = os.environ.get(name)
    return None if value is None else value.lower()


def is_off(name: str) -> bool:
    return _value(name) in _OFF


def is_on(name: str) -> bool:
    return _value(name) not in (None, "", *_OFF)


def prepare() -> None:
    """Checks and sets variables. Call it before MIOpen's first use, when MIOpen reads them."""
    for name in "MIOPEN_DEBUG_COMPILE_ONLY", "MIOPEN_DEVICE_ARCH":
        if is_on(name):
            raise BackendUnavailableError(f"with {name} set, MIOpen runs no kernel; unset it")
    # Otherwise, in the newest releases, Find abandons a slow kernel's stream and keeps polling it,
    # which breaks a later graph capture.
    os.environ.setdefault("MIOPEN_NAIVE_TIMEOUT", "0")
    _replace_temporary_folder()


def _replace_temporary_folder() -> None:
    """Replaces an unusable TMPDIR. MIOpen needs it for lock files, or every convolution fails."""
    name = next((each for each in _TEMPORARY_FOLDERS if each in os.environ), None)
    if name is None or (os.path.isdir(path := os.environ[name]) and os.access(path, os.W_OK)):
        return
    try:
        os.environ["TMPDIR"] = usable = tempfile.gettempdir()
    except OSError as error:
        raise BackendUnavailableError(f"MIOpen needs a folder in {name}: {error}") from error
    message = f"{name} is {path!r}, which is not a writable folder; this process uses {usable}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def searches_fusions() -> bool:
    """Whether compiling a fusion plan may run it too, on buffers that MIOpen allocates."""
    is_enforced = _value("MIOPEN_FIND_ENFORCE") not in (None, "1", "none")
    return is_enforced or _value("MIOPEN_FIND_MODE_FUSION") not in (None, "2", "fast")


def overrides_determinism() -> bool:
    """Whether a variable overrides the convolution descriptor's deterministic attribute."""
    return _value("MIOPEN_DEBUG_CONVOLUTION_DETERMINISTIC") not in (None, "1")


def forbids_gemm() -> bool:
    return _value("MIOPEN_GEMM_ENFORCE_BACKEND") == "3"


def forces_tf32() -> bool:
    """Whether a variable turns TF32 on. In some releases these override the descriptor."""
    return is_on("MIOPEN_TF32_OVERRIDE") or is_on("NVIDIA_TF32_OVERRIDE")
