"""Finds backends by name."""

import contextlib
import importlib.metadata
import os
import pkgutil
import sys
import warnings
from collections.abc import Iterator, Sequence

import attrs

from dnnbackend.arguments import as_instance, suggest
from dnnbackend.config import Config, read_settings
from dnnbackend.errors import BackendUnavailableError, ConfigError, InvalidArgumentError
from dnnbackend.locks import delaying_forks
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.support import DnnSupport

ENTRY_POINT_GROUP = "dnnbackend.backends"

_BUILT_IN = {
    "rocm": "dnnbackend.rocm:MIOpenSupport",
    "cuda": "dnnbackend.cuda:CudnnSupport",
    "reference": "dnnbackend.reference:ReferenceSupport",
}
_registered: dict[str, type[DnnSupport]] = {}


def register_backend(backend: type[DnnSupport], name: str | None = None) -> type[DnnSupport]:
    """Lets a backend be selected by name in this process. It also works as a decorator.

    Args:
        backend: A subclass of `DnnSupport`.
        name: By default, the class's own `name`.

    Returns:
        The class.

    Raises:
        InvalidArgumentError: It is not a `DnnSupport`, or the name is that of a built-in backend.
    """
    if not (isinstance(backend, type) and issubclass(backend, DnnSupport)):
        raise InvalidArgumentError(f"backend must be a subclass of DnnSupport, not {backend!r}")
    name = as_instance("name", backend.name if name is None else name, str).lower()
    if name in (*_BUILT_IN, "auto", DnnSupport.name):
        raise InvalidArgumentError(f"name {name!r} is taken; give {backend.__name__} its own")
    _registered[name] = backend
    return backend


def look_in_working_directory(backend: object) -> None:
    """Lets a command import a `module:Class` backend from the working directory."""
    if ":" in str(backend) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _sources() -> dict[str, str | type[DnnSupport]]:
    installed = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    plug_ins = {point.name.lower(): point.value for point in installed}
    return {**_BUILT_IN, **plug_ins, **_registered, **_BUILT_IN}


def list_backends() -> list[str]:
    """The names of all backends, usable here or not."""
    return list(_sources())


def _load(name: str) -> type[DnnSupport]:
    source = _BUILT_IN.get(name) or _sources().get(name, name)  # listing plug-ins takes a while
    try:
        # Do not hold the fork lock for a plug-in: its import could wait for a thread that needs it.
        with delaying_forks if name in _BUILT_IN else contextlib.nullcontext():
            found = pkgutil.resolve_name(source) if isinstance(source, str) else source
    except Exception as error:  # whatever a plug-in raises while it is imported
        raise BackendUnavailableError(f"cannot import {source}: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, DnnSupport)):
        raise BackendUnavailableError(f"{source} is not a subclass of DnnSupport")
    return found


def _by_priority() -> Iterator[tuple[str, type[DnnSupport]]]:
    loaded = []
    for name in _sources():
        try:
            loaded.append((name, _load(name)))
        except BackendUnavailableError as error:
            warnings.warn(f"skipping the {name} backend: {error}", RuntimeWarning, stacklevel=4)
    yield from sorted(loaded, key=lambda pair: -pair[1].priority)


def check_names(wanted: str | Sequence[str], source: str) -> Sequence[str]:
    """The names in a `backend` setting. A misspelt one is an error, even after a usable one."""
    names = [wanted] if isinstance(wanted, str) else wanted
    for each in names:
        if each in (*_BUILT_IN, "auto") or ":" in each:
            continue
        if each not in (known := [*_sources(), "auto"]):
            raise ConfigError(f"in {source}: backend cannot be {each!r}; {suggest(each, known)}")
    return names


def get_backend(
    name: str | list[str] | tuple[str, ...] | None = None,
    *,
    config: Config | None = None,
    allocator: Allocator | None = None,
) -> DnnSupport:
    """Opens a backend.

    Args:
        name: A backend's name, "auto", "module:Class", or a list of these to try in order. By
            default, the configuration's `backend`.
        config: The settings. By default they are read from the environment and the configuration
            file.
        allocator: Where results and scratch come from; by default the device's caching allocator.

    Returns:
        The first backend that is usable here.

    Raises:
        BackendUnavailableError: None is usable. It gives the reason for each.
        ConfigError: A name or a setting is invalid.
    """
    source = "the arguments"
    if config is None:
        settings = read_settings({} if name is None else {"backend": name})
        config = Config(**{key: value for key, (value, _) in settings.items()})
        source = settings.get("backend", (None, source))[1]
    elif name is not None:
        config = Config(**attrs.asdict(as_instance("config", config, Config)) | {"backend": name})
    names = check_names(as_instance("config", config, Config).backend, source)
    failures = {}
    for each in names:
        for label, backend in _by_priority() if each == "auto" else [(each, None)]:
            try:
                return (backend or _load(label))(config, allocator=allocator)
            except BackendUnavailableError as error:
                failures[label] = error
                if backend is not None and backend.hardware_present():
                    message = f"a GPU is present, but the {label} backend is unusable: {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
    reasons = "\n".join(f"{label}: {error}" for label, error in failures.items())
    cause = next(iter(failures.values()))
    raise BackendUnavailableError(f"no backend is usable\n{reasons}") from cause
