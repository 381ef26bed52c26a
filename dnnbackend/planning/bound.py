"""A call whose plan and values are settled, so that a framework can repeat it by addresses."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dnnbackend.errors import LibraryError, OutOfMemoryError
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.runner import Call
from dnnbackend.planning.shortcut import Addresses
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

_CALLS_KEPT = 64
_ALL_ADDRESSES = 1 << 64


def _wrapped(plan: Plan, device: Device, addresses: Sequence[int]) -> dict[str, Tensor]:
    memory = DeviceMemory(device, 0, _ALL_ADDRESSES)  # one for each would double the time
    operands = zip(plan.problem.operands.items(), addresses, strict=True)
    return {name: Tensor(memory, spec, address) for (name, spec), address in operands}


def _by_addresses(
    plan: Plan, values: Mapping[str, Any], device: Device
) -> Callable[[Stream, Addresses], None]:
    """For a launch that takes a `Call`. Those are kept, since a loop repeats its addresses."""
    launch = plan.launch

    @functools.lru_cache(_CALLS_KEPT)
    def call_for(stream: Stream, addresses: Addresses) -> Call:
        scratch, *operands = addresses
        fields = {**plan.compiled.blank_call, **values, **_wrapped(plan, device, operands)}
        if scratch:
            memory = DeviceMemory(device, scratch, plan.scratch_bytes)
            fields["scratch"] = Tensor(memory, plan.scratch_spec, scratch)
        return Call(**fields, stream=stream)

    return lambda stream, addresses: launch(call_for(stream, addresses))


class BoundCall:
    """One call, to repeat on other memory with few checks. `support.bind` makes one.

    Attributes:
        operands: The tensors that `bind` was given, in the order of the addresses.
        scratch_bytes: The scratch that it needs.
        is_current: A function that tells whether the method would still do the same. It would not
            after `find` or `close`, or within `device.capture()` or `support.compile`.
    """

    def __init__(
        self,
        plan: Plan,
        tensors: Mapping[str, Tensor],
        values: Mapping[str, Any],
        allocator: Allocator,
        is_current: Callable[[], bool],
    ) -> None:
        problem = plan.problem
        self.operands = tuple(tensors[name] for name in problem.operands)
        self.scratch_bytes, self.is_current = plan.scratch_bytes, is_current
        self._plan, self._values, self._allocator = plan, values, allocator
        self._device = self.operands[0].device
        self._enqueue = plan.compiled.enqueue or _by_addresses(plan, values, self._device)
        # For each updated input and each other input, the distances at which their spans meet.
        inputs = [(at, *each.extent) for at, each in enumerate(problem.inputs)]
        self._clashes = [
            (at, other_at, range(low - other_high + 1, high - other_low))
            for at, low, high in inputs
            for other_at, other_low, other_high in inputs
            if problem.input_names[at] in problem.updated and other_at != at
        ]

    def __call__(self, addresses: Sequence[int], stream: Stream, scratch: int = 0) -> None:
        """Enqueues the call. Nothing is ordered, so the memory must be ready on `stream`.

        Args:
            addresses: One for each of `operands`, of a tensor with the same spec, `aligned`
                included. The results must overlap no other operand. None of that is checked.
            stream: An open stream of the backend's device.
            scratch: The aligned address of `scratch_bytes`. By default the backend allocates them.

        Raises:
            InvalidArgumentError: An input that is updated overlaps another.
            OutOfMemoryError: The scratch could not be allocated.
        """
        if stream.shared and stream.is_capturing:
            return self._run_checked(addresses, stream)
        for at, other_at, distances in self._clashes:
            if addresses[other_at] - addresses[at] in distances:
                return self._run_checked(addresses, stream)
        borrowed = None
        if self.scratch_bytes and not scratch:
            try:
                borrowed = DeviceMemory.allocate(self._allocator, self.scratch_bytes, stream)
            except OutOfMemoryError:
                return self._run_checked(addresses, stream)  # which looks for a leaner plan
            scratch = borrowed.pointer
        try:
            self._enqueue(stream, (scratch, *addresses))
        except LibraryError as error:
            error.problem = self._plan.problem
            raise
        finally:
            if borrowed:
                borrowed.release()

    def _run_checked(self, addresses: Sequence[int], stream: Stream) -> None:
        fields = {**self._values, **_wrapped(self._plan, self._device, addresses)}
        self._plan.run(fields, True, stream, None)
