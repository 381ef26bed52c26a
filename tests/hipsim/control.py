"""Lets a test inspect and disturb the simulated devices of its own process."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

SKIP_REASON = "needs the simulated AMD device: use tests/hipsim/run"
_MAX_DEVICES = 2  # as in runtime/hipsim.h


class Counters(NamedTuple):
    """The `live_` fields and `queued` describe the present. The others only grow."""

    live_allocations: int
    live_bytes: int
    live_streams: int
    live_events: int
    live_modules: int
    live_graphs: int
    allocations: int
    launches: int  # kernels, GEMMs and graphs, counted when they are queued
    waits: int  # synchronisations, blocking copies and frees
    queued: int  # work on all streams that has not run yet


def is_active() -> bool:
    """Whether this process was started under tests/hipsim/run."""
    prefix = os.environ.get("ROCM_PATH")
    return prefix is not None and Path(prefix, "libexec/hipsim").is_dir()


def release() -> str | None:
    """The simulated release of ROCm, such as "7.2"."""
    return os.environ["HIPSIM_ROCM"] if is_active() else None


def counters(device: int | None = None) -> Counters:
    """Those of the device with this ordinal, or by default the total of all devices."""
    if device is not None and not 0 <= device < device_count():
        raise ValueError(f"there is no device {device}")
    rows = (ctypes.c_uint64 * len(Counters._fields) * _MAX_DEVICES)()
    _runtime().hipsim_get_counters(rows)
    return Counters(*(map(sum, zip(*rows, strict=True)) if device is None else rows[device]))


def device_count() -> int:
    """The number of visible devices."""
    count = ctypes.c_int()
    _runtime().hipGetDeviceCount(ctypes.byref(count))
    return count.value


def current_device() -> int:
    """The ordinal of this thread's current device."""
    device = ctypes.c_int()
    _runtime().hipGetDevice(ctypes.byref(device))
    return device.value


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make a device current in this thread, as a framework would, until the block ends."""
    previous = current_device()
    if _runtime().hipSetDevice(device):
        raise ValueError(f"there is no device {device}")
    try:
        yield
    finally:
        _runtime().hipSetDevice(previous)


def fail_allocation(nth: int = 1) -> None:
    """Make the nth hipMalloc from now report that memory is out, once. 0 cancels that."""
    if nth < 0:
        raise ValueError(f"nth must not be negative, got {nth}")
    _runtime().hipsim_fail_allocation(ctypes.c_uint64(nth))


@contextmanager
def failing_allocation(nth: int = 1) -> Iterator[None]:
    """Like `fail_allocation`, but cancelled on leaving, so it cannot reach the next test."""
    fail_allocation(nth)
    try:
        yield
    finally:
        fail_allocation(0)


def clear_fault() -> str | None:
    """Make the devices usable again, and return the fault's message if there was one.

    Work that was still queued at the fault is dropped, on every device.
    """
    message = ctypes.create_string_buffer(1024)
    _runtime().hipsim_clear_fault(message, ctypes.c_size_t(len(message)))
    return message.value.decode() or None


@functools.cache
def _runtime() -> ctypes.CDLL:
    if not is_active():
        raise RuntimeError(SKIP_REASON)
    return ctypes.CDLL(str(Path(os.environ["ROCM_PATH"], "lib/libamdhip64.so")))
