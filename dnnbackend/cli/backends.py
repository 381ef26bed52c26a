"""Opens the backends that a subcommand runs on."""

import argparse
from collections.abc import Sequence

import attrs

from dnnbackend.driver import Controls
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.registry import get_backend, look_in_working_directory
from dnnbackend.support import DnnSupport

BACKEND_HELP = "run on this backend, not on the configured one; repeat it for several"
SIMULATED = "simulated device: its timings are meaningless"


@attrs.frozen
class Target:
    """An open backend, with the name that labels it in the output."""

    name: str
    support: DnnSupport
    _variants: dict[tuple[str, bool], DnnSupport] = attrs.field(factory=dict, init=False)

    @property
    def is_simulated(self) -> bool:
        return self.support.device.is_simulated

    def __str__(self) -> str:
        text = f"{self.name}: {self.support.version} on {self.support.device.name}"
        return f"{text} [{SIMULATED}]" if self.is_simulated else text

    def to_json(self) -> dict[str, object]:
        return {
            "name": self.name,
            "library": self.support.version,
            "device": self.support.device.name,
            "simulated": self.is_simulated,
        }

    def configured(self, controls: Controls) -> DnnSupport:
        """The backend, reconfigured as a command's -S and -s flags ask."""
        if (mode := controls.algorithm_mode) is None:
            return self.support
        exhaustive = controls.search or self.support.config.exhaustive_search
        if (mode, exhaustive) not in self._variants:
            variant = self.support.with_config(algorithm_mode=mode, exhaustive_search=exhaustive)
            self._variants[mode, exhaustive] = variant
        return self._variants[mode, exhaustive]


def add_backend_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help=BACKEND_HELP,
    )


def open_targets(names: Sequence[str], device: str | None = None) -> list[Target]:
    """Opens the named backends, or the configured one if `names` is empty."""
    targets: dict[str, Target] = {}
    requested: Sequence[str | None] = names or [None]
    for name in requested:
        look_in_working_directory(name)
        support = get_backend(name, device=device)
        # Label a `module:Class` backend by that path: it may have inherited its parent's name.
        label = name if name and ":" in name else support.name
        if label in targets:
            raise InvalidArgumentError(f"--backend names {label} twice")
        targets[label] = Target(label, support)
    return list(targets.values())
