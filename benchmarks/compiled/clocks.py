"""Times and profiles one contender, with PyTorch's means alone."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.side_by_side.arena import Contender
from benchmarks.sweep.entries import Record
from benchmarks.sweep.timing import profiled

_SAMPLES = 10
_TURN_SECONDS = 0.02  # slow calls get fewer samples
_STALL_CYCLES = 500_000  # for each call to be enqueued; about 0.3 ms
_PROFILED_CALLS = 5


def captured(function: Contender, pool: Any) -> Contender:
    """The replay of a CUDA graph of one call."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
        result = function()

    def replay(keep_alive: Contender = function) -> Any:
        graph.replay()
        return result

    return replay


def by_wall(function: Contender, wait: Callable[[], None]) -> list[float]:
    """Seconds of single calls, each from an idle device until it is idle again."""
    function()
    samples: list[float] = []
    while len(samples) < 2 or (len(samples) < 2 * _SAMPLES and sum(samples) < _TURN_SECONDS):
        wait()
        began = time.perf_counter()
        function()
        wait()
        samples.append(time.perf_counter() - began)
    return samples


def by_events(function: Contender) -> list[float]:
    """The GPU's seconds for each of a few calls, which the host has enqueued ahead of it."""

    def run(calls: int) -> list[float]:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(calls + 1)]
        torch.cuda._sleep(_STALL_CYCLES * calls)
        marks[0].record()
        for mark in marks[1:]:
            function()
            mark.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(marks)]

    return run(max(2, min(_SAMPLES, round(_TURN_SECONDS / run(1)[0]))))


def launches(function: Contender, is_gpu: bool) -> list[Record]:
    """The name and seconds of each kernel of one call, in order."""
    wait = torch.cuda.synchronize if is_gpu else lambda: None
    events = profiled(function, wait, is_gpu, _PROFILED_CALLS)
    count = max(1, round(len(events) / _PROFILED_CALLS))
    # Another process may interrupt a kernel, so take each launch's best time.
    return [
        {"name": name, "seconds": min(time for each, time in events[at::count] if each == name)}
        for at, (name, _) in enumerate(events[:count])
    ]
