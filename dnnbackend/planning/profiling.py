"""Times plans on private buffers, so that nothing of the caller's is read or written."""

import math
import statistics
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy

from dnnbackend.ops.problem import Problem
from dnnbackend.ops.random_bits import random_words
from dnnbackend.planning.runner import Call, blank_call
from dnnbackend.runtime import captures
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.dtypes import FLOATS
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor, upload_repeated

SAMPLES = 5
_GIVE_UP_RATIO = 3  # stop sampling a plan that is this many times slower than the best
_START_UP_SECONDS = 0.25  # what a first launch may spend on loading its code
_SAMPLE_SECONDS = 2e-4  # shorter launches are timed several at once
_LONGEST_STALL = 5e-3
_PATTERN_ELEMENTS = 1 << 18


class ProfileResult(NamedTuple):
    """The measured time of one algorithm."""

    algorithm: str
    time: float  # seconds for one launch
    scratch_bytes: int


class Timeable(Protocol):
    """What timing needs of a `Plan`."""

    algorithm: str
    scratch_bytes: int

    def __call__(self, *operands: Any, stream: Stream, **values: Any) -> Any: ...


class Bench:
    """A stream, operands and launch values for one problem."""

    def __init__(
        self, problem: Problem, device: Device, allocator: Allocator, values: Mapping[str, Any]
    ) -> None:
        captures.refuse("the timing of a plan")
        captures.refuse_in_trace("time a plan", "do that before")
        self._problem, self._device, self._allocator = problem, device, allocator
        self._values = problem.timing_values(values)
        problem.launch_values(self._values)
        self._stream = device.create_stream()
        self._operands: dict[str, Tensor] = {}

    def __enter__(self) -> Self:
        try:
            for name, spec in self._problem.operands.items():
                self._operands[name] = self._filled(spec)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for tensor in self._operands.values():
            tensor.memory.release()
        self._stream.close()

    def _filled(self, spec: TensorSpec) -> Tensor:
        """Floats are random, since zeros run faster, and positive, since one may be a variance."""
        tensor = self._device.empty(spec, stream=self._stream, allocator=self._allocator)
        # Avoid `numpy.random`: it is imported on first use, and a fork during that import would
        # leave the child with the import lock held.
        random = random_words(0, numpy.arange(min(spec.span, _PATTERN_ELEMENTS))) / 2**64
        pattern = random / 16 if spec.dtype in FLOATS else numpy.zeros_like(random)
        upload_repeated(tensor, pattern, self._stream)
        return tensor

    def call(self) -> Call:
        """For a backend's own search. It has no scratch."""
        values = self._problem.launch_values(self._values)
        fields = {**blank_call(self._problem, self._device), **self._operands, **values}
        return Call(**fields, stream=self._stream)

    def _seconds(self, plan: Timeable, launches: int, host_seconds: float = 0) -> float:
        if launches > 1:  # queue them all behind a delay, or this would time the host instead
            self._device.stall(self._stream, min(launches * host_seconds, _LONGEST_STALL))
        start = self._stream.record(timing=True)
        for _ in range(launches):
            plan(*self._operands.values(), stream=self._stream, **self._values)
        return self._stream.record(timing=True).seconds_since(start) / launches

    def profile(
        self,
        plan: Timeable,
        best: float = math.inf,
        deadline: float = math.inf,
        samples: int = SAMPLES,
    ) -> ProfileResult:
        """The median time. Sampling ends at the deadline, or once `best` is out of reach."""
        warm_up = self._seconds(plan, 1)
        times: list[float] = []
        launches = 1
        goes_on = warm_up < _GIVE_UP_RATIO * best + _START_UP_SECONDS
        while goes_on and len(times) < samples and time.monotonic() < deadline:
            times.append(self._seconds(plan, launches, max(times, default=0)))
            launches = min(math.ceil(_SAMPLE_SECONDS / max(times[-1], 1e-9)), 20)
            # A single short launch mostly measures latency, so always sample it once more.
            goes_on = min(times) < _GIVE_UP_RATIO * best or (len(times) == 1 and launches > 1)
        return ProfileResult(
            plan.algorithm, statistics.median(times or [warm_up]), plan.scratch_bytes
        )
