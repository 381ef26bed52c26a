"""`dnnbackend info`: the backends, their libraries and devices, and the configuration."""

import argparse
import contextlib
import json
import platform
import re
import textwrap
from pathlib import Path
from typing import Any

import attrs
import numpy

import dnnbackend
from dnnbackend.cli.backends import Target
from dnnbackend.cli.terminal import say, table
from dnnbackend.config import Config, read_settings
from dnnbackend.errors import BackendUnavailableError, DnnError
from dnnbackend.gpu import kernel_cache
from dnnbackend.planning.tuning_store import TuningStore
from dnnbackend.registry import get_backend, list_backends
from dnnbackend.runtime.device import names_a_simulator
from dnnbackend.support import DnnSupport

# For each device platform, a pattern for the names of its shared libraries.
_LIBRARIES = {"rocm": "MIOpen|rocblas|amdhip64|hiprtc", "cuda": "cudnn|nvrtc|cuda"}
_MAX_DEVICES = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def library_paths(support: DnnSupport) -> list[str]:
    """The paths of the libraries that are actually loaded. A new search might find others."""
    if (names := _LIBRARIES.get(support.device.platform)) is None:
        return list(numpy.__path__) if support.version.startswith("NumPy") else []
    maps = Path("/proc/self/maps").read_text(errors="replace")
    return sorted(set(re.findall(rf" (/.*/lib(?:{names})\.so[.\d]*)$", maps, re.MULTILINE)))


def _devices(support: DnnSupport) -> list[str]:
    names = []
    with contextlib.suppress(BackendUnavailableError):
        for ordinal in range(_MAX_DEVICES):
            names.append(support.open_device(ordinal).name)
            if support.device.is_host:
                break
    return names


def _backend(name: str, config: Config) -> dict[str, Any]:
    try:
        support = get_backend(name, config=config)
    except DnnError as error:
        return {"name": name, "usable": False, "reason": str(error.__cause__ or error)}
    described = Target(name, support).to_json()
    return {
        **described,
        "usable": True,
        "paths": library_paths(support),
        "devices": _devices(support),
    }


def _backend_text(backend: dict[str, Any]) -> str:
    if not backend["usable"]:
        return f"{backend['name']}: not usable\n{textwrap.indent(backend['reason'], '  ')}"
    lines = [f"{backend['name']}: usable, {backend['library']}"]
    lines += [f"  library {path}" for path in backend["paths"]]
    for ordinal, name in enumerate(backend["devices"]):
        note = ", not hardware" if names_a_simulator(name) else ""
        lines.append(f"  device {ordinal}: {name}{note}")
    return "\n".join(lines)


def _value_text(value: object) -> str:
    if isinstance(value, tuple | list):
        return ", ".join(value) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def run(arguments: argparse.Namespace) -> int:
    given, config = read_settings({}), Config.load()
    settings = {
        name: {"value": value, "source": given[name][1] if name in given else "default"}
        for name, value in attrs.asdict(config).items()
    }
    backends = [_backend(name, config) for name in list_backends()]
    try:
        chosen, problem = get_backend().name, None
    except DnnError as error:
        chosen, problem = None, str(error).partition("\n")[0]
    store = TuningStore(config.tuning_dir).folder
    kernels = cache.folder if (cache := kernel_cache.configured(config)) else None
    if arguments.json:
        document = {
            "version": dnnbackend.__version__,
            "backends": backends,
            "chosen_backend": chosen,
            "tuning_store": store,
            "kernel_cache": kernels,
            "configuration": settings,
        }
        print(json.dumps(document, indent=1, default=str))
    else:
        rows = [(name, _value_text(s["value"]), s["source"]) for name, s in settings.items()]
        say(f"dnnbackend {dnnbackend.__version__} on Python {platform.python_version()}\n")
        say("\n".join(map(_backend_text, backends)))
        say(f"\nchosen backend: {chosen or f'none ({problem})'}\ntuning store: {store}")
        say(f"kernel cache: {kernels or 'off'}\n")
        say(table([("setting", "value", "source"), *rows]))
    return int(chosen is None)
