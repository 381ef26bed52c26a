"""Finds backends by name."""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from dnnbackend.arguments import as_instance, as_int, misspelling_of, suggest
from dnnbackend.config import Config, changed, read_settings
from dnnbackend.errors import BackendUnavailableError, ConfigError, InvalidArgumentError
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.support import DnnSupport, catalogue

Names = str | list[str] | tuple[str, ...]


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
    is_inherited = any(each.__module__ == f"dnnbackend.{name}.support" for each in backend.__mro__)
    if is_inherited or name in (*catalogue.RESERVED, "auto", DnnSupport.name):
        raise InvalidArgumentError(f"name {name!r} is taken; give {backend.__name__} its own")
    catalogue.registered[name] = backend
    return backend


def look_in_working_directory(backend: object) -> None:
    """Lets a command import a `module:Class` backend from the working directory."""
    if ":" in str(backend) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def list_backends() -> list[str]:
    """The names of all backends, usable here or not."""
    return list(catalogue.sources())


def _by_priority() -> list[tuple[str, type[DnnSupport]]]:
    loaded = []
    for name in catalogue.sources():
        try:
            loaded.append((name, catalogue.load(name, DnnSupport)))
        except BackendUnavailableError as error:
            warnings.warn(f"skipping the {name} backend: {error}", RuntimeWarning, stacklevel=4)
    return sorted(loaded, key=lambda pair: -pair[1].priority)


def check_names(wanted: str | Sequence[str], source: str) -> Sequence[str]:
    """The names in a `backend` setting. A misspelt one is an error, even after a usable one.

    Any other unknown name in a list is taken for a plug-in that this node lacks.
    """
    names = [wanted] if isinstance(wanted, str) else wanted
    unknown = [each for each in names if each != "auto" and not catalogue.is_known(each)]
    for each in unknown:
        known = [*catalogue.sources(), "auto"]
        if len(unknown) == len(names) or misspelling_of(each, known):
            raise ConfigError(f"in {source}: backend cannot be {each!r}; {suggest(each, known)}")
    return names


def _configured(config: Config | None, **given: object) -> tuple[Config, Sequence[str]]:
    """The settings, with the arguments that are not None over them, and their backends' names."""
    source, changes = "the arguments", {k: v for k, v in given.items() if v is not None}
    if config is None:
        settings = read_settings(changes)
        config = Config(**{key: value for key, (value, _) in settings.items()})
        source = settings.get("backend", (None, source))[1]
    else:
        config = changed(as_instance("config", config, Config), **changes)
    return config, check_names(config.backend, source)


def _classes(
    names: Sequence[str], failures: dict[str, BackendUnavailableError]
) -> Iterator[tuple[str, type[DnnSupport]]]:
    """The backends to try, with their names. Those that cannot be loaded go into `failures`."""
    for name in names:
        try:
            found = _by_priority() if name == "auto" else [(name, catalogue.load(name, DnnSupport))]
        except BackendUnavailableError as error:
            failures[name] = error
        else:
            yield from (pair for pair in found if pair[0] not in failures)


def first_with_devices(name: Names | None) -> type[DnnSupport] | None:
    """The backend that device 0 of this node would get, as far as that shows without opening it."""
    _, names = _configured(None, backend=name)
    return next((backend for _, backend in _classes(names, {}) if backend.device_count()), None)


def device_count(name: Names | None = None) -> int:
    """How many devices a backend has here. The built-in backends open none to count them.

    Args:
        name: As for `get_backend`. Of several backends, the first that has a device is counted.

    Returns:
        The count, which is 1 for a backend on the host, and 0 if no backend is usable.

    Raises:
        ConfigError: A name or a setting is invalid.
    """
    backend = first_with_devices(name)
    return backend.device_count() if backend else 0


def _ordinal(backend: type[DnnSupport], config: Config) -> int:
    """Among several backends the host stands in for any GPU, so that all ranks fall back alike."""
    ordinal = backend._ordinal_for(config.device)
    is_one_of_several = config.backend == "auto" or not isinstance(config.backend, str)
    return 0 if ordinal and is_one_of_several and backend._runs_on_the_host() else ordinal


def _open(
    backend: type[DnnSupport], config: Config, allocator: Allocator | None, dlpack_type: int | None
) -> DnnSupport | None:
    """None if it cannot use memory of that type."""
    if not (dlpack_type is None or backend._may_use_memory(dlpack_type)):
        return None
    ordinal = _ordinal(backend, config)
    if not (dlpack_type is None or dlpack_type in backend.open_device(ordinal).dlpack_types):
        return None
    return backend(changed(config, device=ordinal), allocator=allocator)


def _has_too_few_devices(backend: type[DnnSupport], config: Config) -> bool:
    ordinal = backend._ordinal_for(config.device)
    return ordinal > 0 and 0 < backend.device_count() <= ordinal


def get_backend(
    name: Names | None = None,
    *,
    device: int | str | None = None,
    config: Config | None = None,
    allocator: Allocator | None = None,
    dlpack_type: int | None = None,
) -> DnnSupport:
    """Opens a backend. If it passes over one that is named but unusable, it warns.

    Args:
        name: A backend's name, "auto", "module:Class", or a list of these to try in order. By
            default, the configuration's `backend`.
        device: The device's ordinal, or "local_rank". By default, the configuration's `device`.
        config: The settings. By default they are read from the environment and the configuration
            file.
        allocator: Where results and scratch come from; by default the device's caching allocator.
        dlpack_type: A `DLDeviceType` code. Backends that cannot use such memory are skipped.

    Returns:
        The first backend that is usable here.

    Raises:
        BackendUnavailableError: None is usable. It gives the reason for each.
        ConfigError: A name or a setting is invalid.
    """
    config, names = _configured(config, backend=name, device=device)
    if dlpack_type is not None:
        as_int("dlpack_type", dlpack_type)
    failures: dict[str, BackendUnavailableError] = {}
    for label, backend in _classes(names, failures):
        try:
            support = _open(backend, config, allocator, dlpack_type)
        except BackendUnavailableError as error:
            failures[label], support = error, None
            if config.backend == "auto" and _has_too_few_devices(backend, config):
                break  # the ordinal is a mistake, and only a list allows the host in its place
            if label not in names and backend.hardware_present():
                message = f"auto passes over the {label} backend, which is unusable: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        if support is not None:
            for skipped in filter(failures.__contains__, names):
                message = f"using the {label} backend, as {skipped} is unusable"
                warnings.warn(f"{message}: {failures[skipped]}", RuntimeWarning, stacklevel=2)
            return support
    reasons = "\n".join(f"{label}: {error}" for label, error in failures.items())
    reasons = reasons or f"none can use memory of DLPack type {dlpack_type}"
    cause = next(iter(failures.values()), None)
    raise BackendUnavailableError(f"no backend is usable\n{reasons}") from cause
