"""Device memory is hidden from the host, poisoned, bounded and counted."""

import resource
import signal
import subprocess
import sys
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

from . import calls, control
from .calls import CallError, allocate, call, download, fill, launch

READ = 'extern "C" __global__ void kernel(char *x, int i) { x[1] = x[i]; }'
WRITE = 'extern "C" __global__ void kernel(char *x, int i) { __syncthreads(); x[i] = 1; }'


@pytest.mark.parametrize("access", ["string_at(x, 1)", "memset(x, 0, 1)"])
def test_the_host_cannot_touch_device_memory(access):
    script = f"""
import ctypes, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
x = ctypes.c_void_p()
assert ctypes.CDLL("libamdhip64.so").hipMalloc(ctypes.byref(x), 8) == 0
ctypes.{access}
"""
    status = subprocess.run([sys.executable, "-c", script], check=False).returncode
    assert -status in (signal.SIGSEGV, signal.SIGBUS)


@pytest.mark.parametrize("size", [1, 1000, (8 << 30) + 1])
def test_new_memory_is_aligned_poisoned_and_cheap(size):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    before, x = resident_bytes(), allocate(size)
    assert x.value % 256 == 0
    assert download(x) == download(c_void_p(x.value + size - 1)) == [0xFF]
    assert resident_bytes() - before < 64 << 20
    call("hipFree", x)


@pytest.mark.parametrize(("source", "verb"), [(READ, "reads"), (WRITE, "writes")], ids=["r", "w"])
@pytest.mark.parametrize("index", [-1, 5, 1 << 30])
def test_an_overrun_is_a_sticky_fault(source, verb, index, capfd):
    x = allocate(5)
    launch(calls.kernel(source), x, c_int(index), threads=4)
    for _ in range(2):
        with pytest.raises(CallError, match="IllegalAddress"):
            call("hipDeviceSynchronize")
    message = f"{verb} 1 bytes at offset {index} of an allocation of 5 bytes"
    assert message in capfd.readouterr().err
    assert message in control.clear_fault()
    launch(calls.kernel(WRITE), x, c_int(4), threads=4)
    assert download(x, 5)[4] == 1


def test_freed_memory_cannot_be_used():
    x = allocate(8)
    call("hipFree", x)
    allocate(8)
    for misuse in (lambda: download(x), lambda: call("hipFree", x)):
        with pytest.raises(CallError, match="InvalidValue"):
            misuse()
    launch(calls.kernel(WRITE), x, c_int(0))
    with pytest.raises(CallError, match="IllegalAddress"):
        call("hipDeviceSynchronize")
    assert "has been freed" in control.clear_fault()


def test_a_kernel_cannot_use_host_memory():
    host = np.zeros(8, "u1")
    launch(calls.kernel(WRITE), c_void_p(host.ctypes.data), c_int(0))
    with pytest.raises(CallError, match="IllegalAddress"):
        call("hipDeviceSynchronize")
    assert "not device memory" in control.clear_fault()


def test_bad_copies_and_fills_are_refused():
    x = allocate(5)
    with pytest.raises(CallError, match="InvalidValue"):
        download(x, 6)
    with pytest.raises(CallError, match="InvalidValue"):
        fill(x, 0, 6, None)
    with pytest.raises(CallError, match="InvalidMemcpyDirection"):
        call("hipMemcpy", x, b"12345", c_size_t(5), calls.DEVICE_TO_DEVICE)


def test_allocations_are_counted():
    before, x, during = control.counters(), allocate(100), control.counters()
    call("hipFree", x)
    after = control.counters()
    assert during.live_bytes == before.live_bytes + 100
    assert during.live_allocations - 1 == after.live_allocations == before.live_allocations
    assert after.allocations == before.allocations + 1


def test_the_nth_allocation_fails_once():
    with control.failing_allocation(2):
        allocate(1)
        with pytest.raises(CallError, match="OutOfMemory"):
            allocate(1)
        assert allocate(1).value


def test_the_device_runs_out_of_memory():
    x = allocate(9 << 30)
    with pytest.raises(CallError, match="OutOfMemory"):
        allocate(9 << 30)
    call("hipFree", x)
