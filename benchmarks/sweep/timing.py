"""Captures contenders in graphs, times them in turns, and profiles their kernels."""

import collections
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import dnnbackend as dnn
from benchmarks.side_by_side.arena import Contender

_SAMPLES = 3
_WALL_SAMPLES = 5  # the host's time varies more
_MOST_CALLS = 50
_CPU_SECONDS = 0.03  # for all the samples of a problem
_SHORTEST_SAMPLE = 200e-6  # seconds; beside this, a graph's launch does not count
_HOPELESS = 2e-3  # seconds; see `seconds`
_ENQUEUE_SECONDS = 40e-6  # the host's time for an event and a replay
_PROFILED_CALLS = 3


class Timed(NamedTuple):
    """A contender, as a graph of one call and a graph of `calls`. Both may be plain calls."""

    once: Contender
    many: Contender
    calls: int = 1


def calls_per_graph(problem: dnn.Problem) -> int:
    """Enough to fill a sample on a fast GPU. Nothing can be timed while other workers prepare."""
    nbytes = sum(spec.nbytes for spec in problem.operands.values())
    flops_per_second = 5e13 if problem.dtype.itemsize > 2 else 6e14
    at_best = 2e-6 + max(nbytes / 3e12, problem.flops / flops_per_second)
    return max(1, min(_MOST_CALLS, round(_SHORTEST_SAMPLE / at_best)))


class Graphs:
    """One round's graphs. Each contender must have run before it is captured.

    PyTorch's share a pool, since they run one at a time and nobody reads their results. They are
    freed together, since freeing one may free a cuBLAS workspace that the others use.
    """

    def __init__(self, device: dnn.Device) -> None:
        self._device = device
        self._pool = None if device.is_host else torch.cuda.graph_pool_handle()
        self._kept: list[object] = []

    def _ours(self, function: Contender, calls: int) -> Contender:
        with self._device.capture() as graph:
            for _ in range(calls):
                function()
        return graph.replay

    def _torchs(self, function: Contender, calls: int) -> Contender:
        # `torch.cuda.graph` would synchronize and empty the allocator's cache each time.
        self._kept += function, (graph := torch.cuda.CUDAGraph())
        graph.capture_begin(pool=self._pool)
        try:
            for _ in range(calls):
                function()
        finally:
            graph.capture_end()
        return graph.replay

    def capture(self, function: Contender, calls: int, is_ours: bool) -> Timed:
        capture = self._ours if is_ours else self._torchs
        once = capture(function, 1)
        return Timed(once, capture(function, calls) if calls > 1 else once, calls)


def _by_events(device: dnn.Device, launches: Sequence[Contender]) -> list[float]:
    stream = device.default_stream
    device.stall(stream, _ENQUEUE_SECONDS * len(launches))  # so the GPU never waits for the host
    marks = [stream.record(timing=True)]
    for launch in launches:
        launch()
        marks.append(stream.record(timing=True))
    return [end.seconds_since(start) for start, end in itertools.pairwise(marks)]


def _by_wall(device: dnn.Device, launches: Sequence[Contender]) -> list[float]:
    def one(launch: Contender) -> float:
        device.synchronize()
        start = time.perf_counter()
        launch()
        device.synchronize()
        return time.perf_counter() - start

    return [one(launch) for launch in launches]


def seconds(
    device: dnn.Device, contenders: Sequence[Timed], essential: int, is_captured: bool
) -> list[float]:
    """Each one's median time for a call.

    After the first `essential` contenders, one that is far behind is launched only once.
    """
    clock = _by_events if is_captured else _by_wall
    times = clock(device, [each.once for each in contenders])
    cutoff = max(_HOPELESS, 4 * min(times))
    running = [at for at, first in enumerate(times) if at < essential or first < cutoff]
    if is_captured:  # a graph's first launch also uploads it, so look again at the slow ones
        slow = [at for at in running if times[at] > _SHORTEST_SAMPLE and contenders[at].calls > 1]
        for at, again in zip(
            slow, clock(device, [contenders[at].once for at in slow]), strict=True
        ):
            times[at] = again
    chosen = {
        at: Timed(each.once, each.once) if times[at] > _SHORTEST_SAMPLE else each
        for at, each in enumerate(contenders)
        if at in running
    }
    for each in chosen.values():
        if each.calls > 1:
            each.many()  # warm up
    count = _SAMPLES if is_captured else _WALL_SAMPLES
    if device.is_host:  # a short call's time varies most, and costs least to repeat
        count = max(_SAMPLES, min(_MOST_CALLS, round(_CPU_SECONDS / sum(times))))
    samples = clock(device, [each.many for each in chosen.values()] * count)
    for place, (at, each) in enumerate(chosen.items()):
        times[at] = statistics.median(samples[place :: len(chosen)]) / each.calls
    return times


def profiled(
    function: Contender, wait: Callable[[], None], is_gpu: bool, calls: int
) -> list[tuple[str, float]]:
    """The name and seconds of each kernel that the calls launch, in order."""
    kind = "CUDA" if is_gpu else "CPU"
    function()
    wait()
    activities = [getattr(torch.profiler.ProfilerActivity, kind)]
    with torch.profiler.profile(activities=activities) as profile:
        for _ in range(calls):
            function()
        wait()
    return [
        (event.name, event.time_range.elapsed_us() / 1e6)
        for event in sorted(profile.events(), key=lambda each: each.time_range.start)
        if event.device_type == getattr(torch.autograd.DeviceType, kind)
    ]


def kernels(device: dnn.Device, function: Contender) -> list[dict[str, Any]]:
    """The name, launches and seconds of each kernel in one call, from the most time down."""
    durations = collections.defaultdict(list)
    for name, seconds in profiled(
        function, device.synchronize, not device.is_host, _PROFILED_CALLS
    ):
        durations[name].append(seconds)
    found = []
    for name, times in durations.items():
        # Another worker may interrupt a kernel, so take each launch's best time.
        count = max(1, round(len(times) / _PROFILED_CALLS))
        total = sum(min(times[launch::count]) for launch in range(count))
        found.append({"name": name, "launches": count, "seconds": total})
    return sorted(found, key=lambda each: -each["seconds"])
