"""Refuses a problem that the host has no room for, before the system would kill the process."""

import contextlib
import math
import os
import re
from pathlib import Path

from dnnbackend.cli.measure.folding import elements
from dnnbackend.cli.terminal import size
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.device import Device

_ORACLE_BYTES = 64  # for each element: the oracle and the bounds hold several float64 copies
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def available_bytes() -> float:
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError):
        found = re.findall(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
        limits += [int(kilobytes) * 1024 for kilobytes in found]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no limit reads as "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def check_room(problem: Problem, device: Device, small: Problem | None = None) -> None:
    """`small` is what the oracle will solve. A GPU refuses by itself, on allocation."""
    spans = [spec.span * spec.dtype.itemsize for spec in problem.operands.values()]
    needed = 2 * max(spans) + (_ORACLE_BYTES * elements(small) if small else 0)
    if device.is_host:  # its runners keep whole temporaries in float32
        needed += sum(spans) + 8 * elements(problem)
    if needed > (available := available_bytes()):
        raise MemoryError(
            f"it needs about {size(needed)} of host memory, and {size(int(available))} is available"
        )
