"""The ROCm releases and the GPUs that can be simulated, and the variables that choose one."""

import os
from collections.abc import Collection
from typing import NamedTuple

from .system import SetupError


class Release(NamedTuple):
    name: str
    hip_major: int
    rocblas_major: int

    @property
    def compiles_in_process(self) -> bool:
        """From ROCm 7 on, Debian's MIOpen uses hipRTC and comgr, and starts no compiler."""
        return self.hip_major >= 7


# The first of each is the default. runtime/device.c has each architecture's properties.
RELEASES = {release.name: release for release in (Release("7.2", 7, 5), Release("6.4", 6, 4))}
ARCHITECTURES = ("gfx942", "gfx90a", "gfx1030", "gfx1100", "gfx1201")


def _chosen(variable: str, choices: Collection[str]) -> str:
    value = os.environ.get(variable) or next(iter(choices))
    if value not in choices:
        raise SetupError(f"{variable} cannot be {value!r}; choose from {', '.join(choices)}")
    return value


def chosen_release() -> Release:
    return RELEASES[_chosen("HIPSIM_ROCM", RELEASES)]


def chosen_architecture() -> str:
    return _chosen("HIPSIM_ARCH", ARCHITECTURES)
