"""Makes hip-python 6.4, 7 or 10 use the HIP and hipRTC that our MIOpen is linked to."""

import importlib
import os
from typing import Any

from dnnbackend.errors import BackendUnavailableError
from dnnbackend.rocm.alias import alias

_ADVICE = 'Install it with `pip install ".[rocm]"` in a clone of dnnbackend.'


def bound_to(path: str) -> tuple[Any, Any]:
    """Binds the modules hip and hiprtc to `path`. Each keeps the library that it opens first."""
    try:
        from hip import hip, hiprtc
    except ImportError as error:
        raise BackendUnavailableError(f"cannot import hip-python: {error}. {_ADVICE}") from error
    if not hip.__name__.startswith("rocm.bindings"):  # before 10, they open bare names
        alias("libamdhip64.so", path)
        alias("libhiprtc.so", path)
        return hip, hiprtc
    # From 10 on they search for the library, and may find another install. Patch the search.
    paths: Any = importlib.import_module("rocm.bindings.util.paths")
    search = paths.get_library_path
    paths.get_library_path = lambda name: os.fsencode(path)
    try:
        hip.has_symbol("hipMalloc")
        hiprtc.has_symbol("hiprtcVersion")
    finally:
        paths.get_library_path = search
    return hip, hiprtc
