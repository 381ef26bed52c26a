"""Refuses a problem that would exhaust host memory, before the system kills the process."""

import contextlib
import math
import os
import re
from pathlib import Path

import attrs

from dnnbackend.cli.measure.folding import elements
from dnnbackend.cli.terminal import size
from dnnbackend.driver import Job
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.window import padded_sizes
from dnnbackend.runtime.device import Device

_ORACLE_BYTES = 64  # per element: the oracle and the bounds hold several float64 copies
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


def _working_elements(job: Job) -> int:
    """The elements that NumPy's formulas hold: the operands, plus any padding or CTC's paths."""
    match problem := job.problem:
        case ConvolutionBase(conv=window) | PoolingProblem(pooling=window):
            padded = math.prod(padded_sizes(problem.x.shape[2:], window.padding))
            extra = math.prod(problem.x.shape[:2]) * padded - problem.x.size
        case CtcProblem(logits=logits):
            extra = math.prod(logits.shape[:2]) * (2 * max(job.label_lengths or [0]) + 1)
        case _:
            extra = 0
    return elements(problem) + extra


def check_host_memory(job: Job, device: Device, small: Problem | None = None) -> None:
    """Raises MemoryError if the job, and the oracle's problem `small`, exceed host memory.

    GPU memory is not checked here, because an allocation there fails cleanly.
    """
    spans = [spec.span * spec.dtype.itemsize for spec in job.problem.operands.values()]
    needed = 2 * max(spans)
    if small is not None:
        needed += _ORACLE_BYTES * _working_elements(attrs.evolve(job, problem=small))
    if device.is_host:  # a host backend's runners keep full-size temporaries in float32
        needed += sum(spans) + 8 * _working_elements(job)
    if needed > (available := available_bytes()):
        raise MemoryError(
            f"it needs about {size(needed)} of host memory, and {size(int(available))} is available"
        )
