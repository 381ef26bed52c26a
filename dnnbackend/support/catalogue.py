"""The names of backends: built in, installed as plug-ins, or registered in this process."""

import contextlib
import importlib.metadata
import pkgutil
from typing import TypeVar

from dnnbackend.errors import BackendUnavailableError
from dnnbackend.locks import delaying_forks

_Base = TypeVar("_Base")

ENTRY_POINT_GROUP = "dnnbackend.backends"

# By path, since each derives from `DnnSupport`, and is imported only when it is wanted.
BUILT_IN = {
    "rocm": "dnnbackend.rocm:MIOpenSupport",
    "cuda": "dnnbackend.cuda:CudnnSupport",
    "onednn": "dnnbackend.onednn:OneDnnSupport",
    "reference": "dnnbackend.reference:ReferenceSupport",
}
# Plug-ins could take the name "onednn" before we did, so one of that name replaces ours.
RESERVED = {name: source for name, source in BUILT_IN.items() if name != "onednn"}
registered: dict[str, type] = {}


def sources() -> dict[str, str | type]:
    installed = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    plug_ins = {point.name.lower(): point.value for point in installed}
    return {**BUILT_IN, **plug_ins, **registered, **RESERVED}


def is_known(name: str) -> bool:
    return name in BUILT_IN or ":" in name or name in sources()  # listing plug-ins takes a while


def load(name: str, base: type[_Base]) -> type[_Base]:
    """The class of a known name or a `module:Class` path, which must derive from `base`."""
    source = RESERVED.get(name) or sources().get(name, name)
    if source == name and ":" not in name:
        raise BackendUnavailableError("no such backend is installed")
    try:
        # Do not hold the fork lock for a plug-in: its import could wait for a thread that needs it.
        with delaying_forks if source in BUILT_IN.values() else contextlib.nullcontext():
            found = pkgutil.resolve_name(source) if isinstance(source, str) else source
    except Exception as error:  # whatever a plug-in raises while it is imported
        raise BackendUnavailableError(f"cannot import {source}: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise BackendUnavailableError(f"{source} is not a subclass of DnnSupport")
    return found
