"""Work runs only when something waits for it, and in no more order than HIP promises."""

from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int, c_size_t

import numpy as np
import pytest

from . import calls, control
from .calls import CallError, allocate, call, create, download, fill, launch, new_stream, upload

ADD = 'extern "C" __global__ void kernel(int *x, int value) { x[threadIdx.x] += value; }'


@pytest.mark.parametrize("wait", ["stream", "event", "device", "free"])
def test_work_runs_only_when_waited_for(wait):
    add, x, spare = calls.kernel(ADD), upload(np.zeros(1, "i4")), allocate(1)
    stream, event = new_stream(), create("hipEventCreate")
    launch(add, x, c_int(5), stream=stream)
    call("hipEventRecord", event, stream)
    assert download(x, 1, "i4") == [0]
    assert calls.runtime().hipStreamQuery(stream) == calls.NOT_READY
    waits = {
        "stream": ("hipStreamSynchronize", stream),
        "event": ("hipEventSynchronize", event),
        "device": ("hipDeviceSynchronize",),
        "free": ("hipFree", spare),
    }
    call(*waits[wait])
    assert download(x, 1, "i4") == [5]


def test_a_wait_on_an_event_runs_the_other_stream_up_to_it():
    producer, consumer, x = new_stream(), new_stream(), allocate(1)
    event = create("hipEventCreate")
    fill(x, 1, 1, producer)
    call("hipEventRecord", event, producer)
    fill(x, 2, 1, producer)
    assert download(x, stream=consumer) == [0xFF]
    call("hipStreamWaitEvent", consumer, event, 0)
    call("hipEventRecord", event, producer)  # must not move the wait
    assert download(x, stream=consumer) == [1]


@pytest.mark.parametrize(("flags", "seen"), [(0, 7), (calls.NON_BLOCKING, 0xFF)])
def test_the_null_stream_is_ordered_with_blocking_streams_only(flags, seen):
    stream, x, y = new_stream(flags), allocate(1), allocate(1)
    fill(x, 7, 1, stream)
    assert download(x) == [seen]
    fill(y, 7, 1, None)
    assert download(y, stream=stream) == [seen]


def test_arguments_and_pageable_sources_are_captured():
    stream, x, source, value = new_stream(), allocate(4), np.array([10], "i4"), c_int(1)
    call("hipMemcpyAsync", x, source.ctypes, c_size_t(4), calls.HOST_TO_DEVICE, stream)
    launch(calls.kernel(ADD), x, value, stream=stream)
    source[0] = value.value = -100
    assert download(x, 1, "i4", stream) == [11]


def test_an_asynchronous_download_arrives_at_the_wait():
    stream, x, host = new_stream(), allocate(1), np.zeros(1, "u1")
    call("hipMemcpyAsync", host.ctypes, x, c_size_t(1), calls.DEVICE_TO_HOST, stream)
    before = host[0]
    call("hipStreamSynchronize", stream)
    assert (before, host[0]) == (0, 0xFF)


def test_a_gemm_is_queued_on_its_stream():
    a, b = np.arange(57, dtype="f4").reshape(19, 3), np.arange(21, dtype="f4").reshape(3, 7)
    stream, handle, c = new_stream(), create("rocblas_create_handle"), allocate(19 * 7 * 4)
    call("rocblas_set_stream", handle, stream)
    plain, f32 = 111, 151
    factors = (byref(c_float(1)), upload(b), f32, 7, upload(a), f32, 3)
    result = (byref(c_float(0)), c, f32, 7, c, f32, 7)
    call("rocblas_gemm_ex", handle, plain, plain, 7, 19, 3, *factors, *result, f32, 0, 0, 0)
    assert download(c) == [0xFF]
    assert download(c, 19 * 7, "f4", stream) == (a @ b).ravel().tolist()


def test_polling_ends_and_events_are_then_timed():
    stream, start, stop = new_stream(), create("hipEventCreate"), create("hipEventCreate")
    call("hipEventRecord", start, stream)
    call("hipEventRecord", stop, stream)
    elapsed = c_float(-1)
    assert calls.runtime().hipEventElapsedTime(byref(elapsed), start, stop) == calls.NOT_READY
    statuses = [calls.runtime().hipEventQuery(stop) for _ in range(100)]
    assert statuses == [calls.NOT_READY] * 99 + [0]
    call("hipEventElapsedTime", byref(elapsed), start, stop)
    assert elapsed.value >= 0


@pytest.mark.parametrize("kind", ["Stream", "Event"])
def test_handles_are_counted_and_refused_once_destroyed(kind):
    def live():
        return getattr(control.counters(), f"live_{kind.lower()}s")

    before, handle = live(), create(f"hip{kind}Create")
    assert live() == before + 1
    call(f"hip{kind}Destroy", handle)
    assert live() == before
    with pytest.raises(CallError, match="InvalidHandle"):
        call(f"hip{kind}Synchronize", handle)
    is_unchecked = kind == "Stream" and control.release() != "6.4"  # HIP 7 would use it anyway
    assert bool(control.clear_fault()) == is_unchecked


def test_eight_threads_on_eight_streams():
    add, before = calls.kernel(ADD), control.counters()

    def work(value):
        stream = new_stream()
        for _ in range(20):
            x = allocate(256)
            fill(x, 0, 256, stream)
            for _ in range(5):
                launch(add, x, c_int(value), threads=64, stream=stream)
            assert download(x, 64, "i4", stream) == [5 * value] * 64
            call("hipFree", x)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    after = control.counters()
    assert after.launches - before.launches == 8 * 20 * 5
    assert after.waits - before.waits >= 8 * 20 * 2
