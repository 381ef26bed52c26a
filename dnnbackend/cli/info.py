"""`dnnbackend info`: the backends, their libraries and devices, and the configuration."""

import argparse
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
from dnnbackend.cli.terminal import counted, say, table
from dnnbackend.config import Config, changed, read_settings
from dnnbackend.config.values import as_text
from dnnbackend.errors import DnnError
from dnnbackend.gpu import kernel_cache
from dnnbackend.planning.shipped import open_shipped, place_of_shelf
from dnnbackend.planning.tuning_store import TuningStore
from dnnbackend.registry import get_backend, list_backends
from dnnbackend.runtime.device import names_a_simulator
from dnnbackend.support import DnnSupport

# For each device platform, a pattern for the names of its shared libraries.
_LIBRARIES = {"rocm": "MIOpen|rocblas|amdhip64|hiprtc", "cuda": "cudnn|nvrtc|cuda"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def library_paths(support: DnnSupport) -> list[str]:
    """The paths of the libraries that are actually loaded. A new search might find others."""
    names = _LIBRARIES.get(support.device.platform)
    if (names := "dnnl" if support.version.startswith("oneDNN") else names) is None:
        return list(numpy.__path__) if support.version.startswith("NumPy") else []
    maps = Path("/proc/self/maps").read_text(errors="replace")
    return sorted(set(re.findall(rf" (/.*/lib(?:{names})\.so[.\d]*)$", maps, re.MULTILINE)))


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
        "devices": [support.open_device(each).name for each in range(support.device_count())],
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


def _shipped(config: Config) -> list[dict[str, Any]]:
    shelves = open_shipped(config.shipped_tuning)
    return [{"path": place_of_shelf(each), "records": len(each.records())} for each in shelves]


def run(arguments: argparse.Namespace) -> int:
    given, config = read_settings({}), Config.load()
    settings = {
        name: {"value": value, "source": given[name][1] if name in given else "default"}
        for name, value in attrs.asdict(config).items()
    }
    # Whether a backend is usable here does not depend on these; the choice below does.
    general = changed(config, device=0, rules=(), shipped_tuning=())
    backends = [_backend(name, general) for name in list_backends()]
    try:
        support = get_backend()
        chosen, device, problem = support.name, str(support.device), None
    except DnnError as error:
        chosen, device, problem = None, None, str(error).partition("\n")[0]
    shipped = _shipped(config)
    store = TuningStore(config.tuning_dir).folder
    kernels = cache.folder if (cache := kernel_cache.configured(config)) else None
    if arguments.json:
        settings["rules"]["value"] = list(map(dict, config.rules))
        document = {
            "version": dnnbackend.__version__,
            "backends": backends,
            "chosen_backend": chosen,
            "chosen_device": device,
            "tuning_store": store,
            "shipped_tuning": shipped,
            "kernel_cache": kernels,
            "configuration": settings,
        }
        print(json.dumps(document, indent=1, default=str))
    else:
        settings["rules"]["value"] = len(config.rules) or None  # they are listed below
        rows = [(name, as_text(s["value"]), s["source"]) for name, s in settings.items()]
        say(f"dnnbackend {dnnbackend.__version__} on Python {platform.python_version()}\n")
        say("\n".join(map(_backend_text, backends)))
        say(f"\nchosen backend: {chosen or f'none ({problem})'}")
        say(f"chosen device: {device or 'none'}\ntuning store: {store}")
        for each in shipped:
            say(f"shipped tuning: {each['path']}, {counted(each['records'], 'record')}")
        say(f"kernel cache: {kernels or 'off'}\n")
        say(table([("setting", "value", "source"), *rows]))
        for number, rule in enumerate(config.rules, 1):
            say(("\n" if number == 1 else "") + f"rule {number}: {rule}")
    return int(chosen is None)
