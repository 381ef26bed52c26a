"""Captured work runs at each launch of its graph, and what HIP forbids spoils the capture."""

from ctypes import byref, c_int, c_uint64, c_void_p

import numpy as np
import pytest

from . import calls, control
from .calls import CallError, allocate, call, create, download, launch, new_stream, upload
from .test_streams import ADD

GLOBAL, RELAXED = 0, 2


def test_a_graph_runs_at_each_launch_and_is_freed_after_the_last():
    add, x, stream, graph = calls.kernel(ADD), upload(np.zeros(1, "i4")), new_stream(), c_void_p()
    before = control.counters().live_graphs
    call("hipStreamBeginCapture", stream, RELAXED)
    launch(add, x, c_int(5), stream=stream)
    allocate(1)
    call("hipStreamEndCapture", stream, byref(graph))
    assert download(x, 1, "i4", stream) == [0]
    executable = create("hipGraphInstantiateWithFlags", graph, c_uint64(0))
    call("hipGraphDestroy", graph)
    for _ in range(2):
        call("hipGraphLaunch", executable, stream)
    call("hipGraphExecDestroy", executable)
    assert control.counters().live_graphs == before + 1
    assert download(x, 1, "i4", stream) == [10]
    assert control.counters().live_graphs == before


@pytest.mark.parametrize("mistake", ["stream", "other", "device", "free", "allocate", "copy"])
def test_a_forbidden_call_spoils_the_capture_but_not_the_stream(mistake):
    stream, other, x = new_stream(), new_stream(), allocate(1)
    mistakes = {
        "stream": lambda: call("hipStreamSynchronize", stream),
        "other": lambda: call("hipStreamSynchronize", other),
        "device": lambda: call("hipDeviceSynchronize"),
        "free": lambda: call("hipFree", x),
        "allocate": lambda: allocate(1),
        "copy": lambda: download(x, stream=stream),
    }
    call("hipStreamBeginCapture", stream, GLOBAL)
    with pytest.raises(CallError, match="CaptureUnsupported"):
        mistakes[mistake]()
    with pytest.raises(CallError, match="CaptureInvalidated"):
        call("hipStreamEndCapture", stream, byref(c_void_p()))
    assert download(x, stream=stream) == [0xFF]
    calls.runtime().hipGetLastError()


@pytest.mark.parametrize("rejoins", [True, False])
def test_a_stream_that_joins_a_capture_must_be_waited_for(rejoins):
    add, x, graph = calls.kernel(ADD), upload(np.zeros(1, "i4")), c_void_p()
    first, second, event = new_stream(), new_stream(), create("hipEventCreate")

    def wait(stream, other):
        call("hipEventRecord", event, other)
        call("hipStreamWaitEvent", stream, event, 0)

    call("hipStreamBeginCapture", first, GLOBAL)
    wait(second, first)
    launch(add, x, c_int(5), stream=second)
    if rejoins:
        wait(first, second)
        call("hipStreamEndCapture", first, byref(graph))
        call("hipGraphLaunch", create("hipGraphInstantiateWithFlags", graph, c_uint64(0)), first)
    else:
        with pytest.raises(CallError, match="CaptureInvalidated"):
            call("hipStreamEndCapture", first, byref(graph))
        calls.runtime().hipGetLastError()
    call("hipDeviceSynchronize")
    assert download(x, 1, "i4") == [5 if rejoins else 0]
