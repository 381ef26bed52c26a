"""What is made on a device belongs to it, and using it on the other one is reported."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

from . import calls, control
from .calls import CallError, allocate, call, create, download, fill, launch, new_stream, upload
from .control import on_device
from .test_graphs import GLOBAL, RELAXED
from .test_rocblas import TERMS, dot
from .test_streams import ADD


@pytest.fixture(autouse=True)
def _two_devices(_simulator):
    if control.device_count() < 2:
        pytest.skip("HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES hides a device")
    yield
    calls.runtime().hipGetLastError()


def load_add():
    module = create("hipModuleLoadData", calls.compile_source(ADD))
    return create("hipModuleGetFunction", module, b"kernel")


def empty_graph(stream):
    graph = c_void_p()
    call("hipStreamBeginCapture", stream, RELAXED)
    call("hipStreamEndCapture", stream, byref(graph))
    return graph


def instantiate(graph):
    return create("hipGraphInstantiateWithFlags", graph, c_uint64(0))


@pytest.mark.parametrize(
    ("variables", "buses"),
    [
        ({}, [0, 1]),
        ({"HIP_VISIBLE_DEVICES": "1"}, [1]),
        ({"HIP_VISIBLE_DEVICES": "1,1,0"}, [1, 0]),
        ({"HIP_VISIBLE_DEVICES": "0,10,1"}, [0]),
        ({"HIP_VISIBLE_DEVICES": "-1"}, []),
        ({"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "1"}, [1]),
        ({"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "1"}, [0]),
    ],
)
def test_the_visible_devices_are_numbered_from_0(variables, buses):
    script = """
import ctypes
hip, count, bus, buses = ctypes.CDLL("libamdhip64.so"), ctypes.c_int(), ctypes.c_int(), []
status, PCI_BUS_ID = hip.hipGetDeviceCount(ctypes.byref(count)), 67
while hip.hipDeviceGetAttribute(ctypes.byref(bus), PCI_BUS_ID, len(buses)) == 0:
    buses.append(bus.value)
print(status, count.value, buses)
"""
    others = {k: v for k, v in os.environ.items() if not k.endswith("_VISIBLE_DEVICES")}
    output = subprocess.check_output([sys.executable, "-c", script], env=others | variables)
    no_device = 100
    assert output.decode() == f"{0 if buses else no_device} {len(buses)} {buses}\n"


def test_each_thread_has_its_own_current_device_and_starts_on_0():
    with on_device(1), ThreadPoolExecutor(1) as pool:
        assert pool.submit(control.current_device).result() == 0
        with pytest.raises(CallError, match="InvalidDevice"):
            call("hipSetDevice", 2)
        assert control.current_device() == 1


def test_each_device_counts_its_own_and_the_total_is_their_sum():
    first, second = control.counters(0), control.counters(1)
    with on_device(1):
        add, x, stream = load_add(), allocate(4), new_stream()
        event, graph = create("hipEventCreate"), empty_graph(stream)
    launch(add, x, c_int(1), stream=stream)  # the stream decides, whichever device is current
    call("hipStreamSynchronize", stream)
    changes = [now - then for now, then in zip(control.counters(1), second, strict=True)]
    assert control.Counters(*changes) == (1, 4, 1, 1, 1, 1, 1, 1, 1, 0)
    assert control.counters() == tuple(np.add(control.counters(0), control.counters(1)))
    for name, handle in ("Free", x), ("EventDestroy", event), ("GraphDestroy", graph):
        call(f"hip{name}", handle)
    assert control.counters(1).live_bytes == second.live_bytes
    assert control.counters(0) == first


def test_each_device_has_its_own_memory():
    most = 15 << 30
    first = allocate(most)
    with on_device(1):
        second = allocate(most)
        call("hipFree", first)
        with pytest.raises(CallError, match="OutOfMemory"):
            allocate(most)
    call("hipFree", second)


@pytest.mark.parametrize("wait", ["device", "null stream", "free"])
def test_a_wait_leaves_the_other_devices_work_queued(wait):
    spare = allocate(1)
    with on_device(1):
        x = allocate(1)
        fill(x, 7, 1, None)
    {
        "device": lambda: call("hipDeviceSynchronize"),
        "null stream": lambda: call("hipStreamSynchronize", None),
        "free": lambda: call("hipFree", spare),
    }[wait]()
    assert download(x) == [0xFF]
    with on_device(1):
        assert download(x) == [7]


def test_a_stream_may_wait_for_the_other_devices_event_and_copy_its_memory():
    with on_device(1):
        x, event = allocate(1), create("hipEventCreate")
        fill(x, 7, 1, None)
        call("hipEventRecord", event, None)
    y, stream = allocate(1), new_stream()
    call("hipStreamWaitEvent", stream, event, 0)
    call("hipMemcpyAsync", y, x, c_size_t(1), calls.DEVICE_TO_DEVICE, stream)
    assert download(y, stream=stream) == [7]


@pytest.mark.parametrize("work", ["kernel", "GEMM", "copy"])
def test_work_on_memory_that_it_cannot_reach_faults(work):
    with on_device(1):
        x = upload(np.zeros(TERMS, "f4"))
    expected = "bytes of device 1's memory from device 0"
    if work == "kernel":
        launch(load_add(), x, c_int(1))
    elif work == "GEMM":
        dot(create("rocblas_create_handle"), x, allocate(4))
    else:
        call("hipMemcpyAsync", allocate(1), x, c_size_t(1), calls.DEVICE_TO_DEVICE, None)
        call("hipFree", x)  # which does not wait for device 0
        expected = "has been freed"
    with pytest.raises(CallError, match="IllegalAddress"):
        call("hipDeviceSynchronize")
    message = control.clear_fault()
    assert work in message
    assert expected in message


MISTAKES = {
    "memset": "a memset writes 1 bytes of device 1's memory from device 0",
    "function": "kernel belongs to device 1, but the stream to device 0",
    "event": "the event belongs to device 1, but the stream to device 0",
    "timing": "the events belong to devices 1 and 0",
    "graph": "the graph belongs to device 1, but the stream to device 0",
    "executable": "the executable graph belongs to device 0, but the stream to device 1",
    "GEMM": "a rocBLAS handle of device 1 is used while device 0 is current",
    "GEMM's stream": "a rocBLAS handle belongs to device 0, but the stream to device 1",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_handle_of_the_other_device_is_refused(mistake, capfd):
    with on_device(1):
        add, x, stream = load_add(), allocate(4 * TERMS), new_stream()
        event, graph = create("hipEventCreate"), empty_graph(stream)
        executable, their_blas = instantiate(graph), create("rocblas_create_handle")
    our_event, our_blas = create("hipEventCreate"), create("rocblas_create_handle")
    call("rocblas_set_stream", our_blas, stream)
    mistakes = {
        "memset": lambda: fill(x, 0, 1, None),
        "function": lambda: launch(add, x, c_int(1)),
        "event": lambda: call("hipEventRecord", event, None),
        "timing": lambda: call("hipEventElapsedTime", byref(c_float()), event, our_event),
        "graph": lambda: call("hipGraphLaunch", executable, None),
        "executable": lambda: call("hipGraphLaunch", instantiate(graph), stream),
        "GEMM": lambda: dot(their_blas, x, x),
        "GEMM's stream": lambda: dot(our_blas, x, x),
    }
    before = control.counters().queued
    with pytest.raises(CallError):
        mistakes[mistake]()
    assert capfd.readouterr().err == f"hipsim: {MISTAKES[mistake]}\n"
    assert control.counters().queued == before


@pytest.mark.parametrize(
    ("action", "mode", "spoils"),
    [("wait", RELAXED, True), ("free", GLOBAL, True), ("free", RELAXED, False)],
)
def test_some_calls_spoil_a_capture_on_the_other_device(action, mode, spoils):
    x, hip = allocate(1), calls.runtime()
    with on_device(1):
        stream = new_stream()
    call("hipStreamBeginCapture", stream, mode)
    failed = hip.hipDeviceSynchronize() if action == "wait" else hip.hipFree(x)
    assert bool(hip.hipStreamEndCapture(stream, byref(c_void_p()))) == bool(failed) == spoils
