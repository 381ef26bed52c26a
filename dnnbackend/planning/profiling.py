"""Times plans on private buffers, so that nothing of the caller's is read or written."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy

from dnnbackend.ops.dropout import DropoutState, random_words
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, blank_call
from dnnbackend.runtime import captures
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.dtypes import FLOATS, Array
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

if TYPE_CHECKING:
    from dnnbackend.planning.plan import Plan

SAMPLES = 5
_HOPELESS = 3  # times the best so far
_START_UP_SECONDS = 0.25  # what a first launch may spend on loading its code
_SAMPLE_SECONDS = 2e-4  # shorter launches are timed several at once
_LONGEST_STALL = 5e-3
_PATTERN_ELEMENTS = 1 << 18


class ProfileResult(NamedTuple):
    algorithm: str
    time: float  # seconds for one launch
    scratch_bytes: int


def upload_repeated(tensor: Tensor, values: Array, stream: Stream) -> None:
    """Fills the tensor's memory, gaps included, with these values over and over."""
    (low, high), pattern = tensor.spec.extent, values.astype(tensor.dtype)
    for at in range(low, high, pattern.nbytes or 1):
        nbytes = min(pattern.nbytes, high - at)
        tensor.device.raw_upload(tensor.pointer + at, pattern.ctypes.data, nbytes, stream.handle)


class Bench:
    """A stream, operands and launch values for one problem."""

    def __init__(
        self, problem: Problem, device: Device, allocator: Allocator, values: Mapping[str, Any]
    ) -> None:
        captures.refuse("the timing of a plan")
        self._problem, self._device, self._allocator = problem, device, allocator
        # A copy of a dropout state advances in place of the caller's.
        given = {
            name: v.clone() if isinstance(v, DropoutState) else v for name, v in values.items()
        }
        self._values: dict[str, Any] = problem.sample_values() | given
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
        """Floats are random, as zeros run faster, and positive to suit a variance."""
        tensor = self._device.empty(spec, stream=self._stream, allocator=self._allocator)
        # Not `numpy.random`, which loads on first use: a child forked just then would find that
        # module's import lock held.
        random = random_words(0, numpy.arange(min(spec.span, _PATTERN_ELEMENTS))) / 2**64
        upload_repeated(tensor, random / 16 * (spec.dtype in FLOATS), self._stream)
        return tensor

    def call(self) -> Call:
        """For a backend's own search. It has no scratch."""
        values = self._problem.launch_values(self._values)
        fields = {**blank_call(self._problem, self._device), **self._operands, **values}
        return Call(**fields, stream=self._stream)

    def _seconds(self, plan: Plan, launches: int, host_seconds: float = 0) -> float:
        if launches > 1:  # they must all be waiting, or the host's pace is what gets timed
            self._device.stall(self._stream, min(launches * host_seconds, _LONGEST_STALL))
        start = self._stream.record(timing=True)
        for _ in range(launches):
            plan(*self._operands.values(), stream=self._stream, **self._values)
        return self._stream.record(timing=True).seconds_since(start) / launches

    def profile(
        self, plan: Plan, best: float = math.inf, deadline: float = math.inf, samples: int = SAMPLES
    ) -> ProfileResult:
        """The median time. Sampling ends at the deadline, or once `best` is out of reach."""
        warm_up = self._seconds(plan, 1)
        times: list[float] = []
        launches = 1
        goes_on = warm_up < _HOPELESS * best + _START_UP_SECONDS
        while goes_on and len(times) < samples and time.monotonic() < deadline:
            times.append(self._seconds(plan, launches, max(times, default=0)))
            launches = min(math.ceil(_SAMPLE_SECONDS / max(times[-1], 1e-9)), 20)
            # One short launch is mostly latency, so it gets a second chance.
            goes_on = min(times) < _HOPELESS * best or (len(times) == 1 and launches > 1)
        return ProfileResult(
            plan.algorithm, statistics.median(times or [warm_up]), plan.scratch_bytes
        )
