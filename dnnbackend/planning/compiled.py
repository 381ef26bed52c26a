"""A runner that is ready to launch. It is immutable, and knows nothing of how it was chosen."""

from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import attrs

from dnnbackend.ops.problem import Problem
from dnnbackend.ops.reserve import Origin
from dnnbackend.planning.runner import Call, Launch, Packing, Runner, Trait, blank_call
from dnnbackend.planning.shortcut import Addresses, AddressLaunch
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.dtypes import uint8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream

HOST_FALLBACK = "host_fallback"


def _launching(launch: Launch, scratch_bytes: int, device: Device) -> dict[str, Any]:
    return {
        "launch": device.bound(launch),
        "enqueue": device.bound(launch.enqueue) if isinstance(launch, AddressLaunch) else None,
        "scratch_bytes": scratch_bytes,
        "scratch_spec": TensorSpec((scratch_bytes,), uint8),
    }


@attrs.frozen(eq=False, kw_only=True)
class Compiled:
    """The fields that `Runner` also has mean the same here."""

    problem: Problem
    algorithm: str
    launch: Launch  # makes the device current first
    enqueue: Callable[[Stream, Addresses], None] | None  # the same, if addresses are all it needs
    blank_call: Mapping[str, Any]
    scratch_bytes: int
    scratch_spec: TensorSpec
    scratch_for: Callable[[Mapping[str, Any]], int] | None
    reserve_bytes: int
    deterministic: bool
    traits: frozenset[Trait]
    last_resort: bool
    warning: str | None
    packing: Callable[[], Packing | None] | None
    steps: tuple["Compiled", ...]
    origin: Origin  # the backend's runner that does this problem's work, below any lowerings
    uses_host: bool  # whether it, or any step, is a host fallback

    @classmethod
    def of(
        cls,
        problem: Problem,
        runner: Runner,
        steps: tuple["Compiled", ...],
        backend: str,
        device: Device,
    ) -> Self:
        """From a prepared runner."""
        on_device = () if runner.name == HOST_FALLBACK else steps
        restated = [step.origin for step in on_device if type(step.problem) is type(problem)]
        return cls(
            problem=problem,
            algorithm=runner.name,
            **_launching(cast(Launch, runner.launch), runner.scratch_bytes, device),
            blank_call=blank_call(problem, device),
            scratch_for=runner.scratch_for,
            reserve_bytes=runner.reserve_bytes,
            deterministic=runner.deterministic,
            traits=cast(frozenset[Trait], runner.traits),
            last_resort=runner.last_resort,
            warning=runner.warning,
            packing=runner.packing,
            steps=steps,
            origin=restated[-1] if restated else Origin(backend, runner.name, problem.dtype),
            uses_host=runner.name == HOST_FALLBACK or any(step.uses_host for step in steps),
        )

    def with_packing(self, packing: Packing, device: Device) -> Self:
        """For calls whose operand has been packed."""
        fields = _launching(packing.launch, packing.scratch_bytes, device)
        return attrs.evolve(self, **fields, scratch_for=None, packing=None)

    def scratch_spec_for(self, values: Mapping[str, Any]) -> TensorSpec:
        """The scratch that a launch with these values needs."""
        if self.scratch_for is None:
            return self.scratch_spec
        return TensorSpec((self.scratch_for(values),), uint8)

    def open_reserve(self, call: Call, allocator: Allocator) -> None:
        """Allocates the reserve that the call will write, or orders the stream to read it."""
        reserve, stream = call.reserve, call.stream
        if self.problem.op.reserve == "reads":
            stream.device.as_tensor(reserve.memory, "reserve").memory.before_read(stream)
        else:
            spec = TensorSpec((self.reserve_bytes,), uint8)
            memory = stream.device.empty(spec, stream=stream, allocator=allocator)
            reserve.begin(self.origin, memory)
