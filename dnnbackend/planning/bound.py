"""A call whose plan and values are settled, so that a framework can repeat it by addresses."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dnnbackend.errors import LibraryError, OutOfMemoryError
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.runner import Call
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

_ALL_ADDRESSES = 1 << 64


class BoundCall:
    """One call, to repeat on other memory with few checks. `support.bind` makes one.

    Attributes:
        operands: The tensors that `bind` was given, in the order of the addresses.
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
        self.is_current = is_current
        self._plan, self._values, self._allocator = plan, values, allocator
        self._device = self.operands[0].device
        self._operands = list(problem.operands.items())
        self._constants = {**plan.compiled.blank_call, **values}
        self._enqueue = plan.compiled.enqueue
        # For each updated input and each other input, the distances at which their spans meet.
        inputs = [(at, *each.extent) for at, each in enumerate(problem.inputs)]
        self._clashes = [
            (at, other_at, range(low - other_high + 1, high - other_low))
            for at, low, high in inputs
            for other_at, other_low, other_high in inputs
            if problem.input_names[at] in problem.updated and other_at != at
        ]

    def __call__(self, addresses: Sequence[int], stream: Stream) -> None:
        """Enqueues the call. Nothing is ordered, so the memory must be ready on `stream`.

        Args:
            addresses: One for each of `operands`, of a tensor with the same spec, `aligned`
                included. The results must overlap no other operand. None of that is checked.
            stream: An open stream of the backend's device.

        Raises:
            InvalidArgumentError: An input that is updated overlaps another.
            OutOfMemoryError: The scratch could not be allocated.
        """
        plan, scratch = self._plan, None
        if stream.shared and stream.is_capturing:
            return self._run_checked(addresses, stream)
        for at, other_at, distances in self._clashes:
            if addresses[other_at] - addresses[at] in distances:
                return self._run_checked(addresses, stream)
        if plan.scratch_bytes:
            try:
                scratch = DeviceMemory.allocate(self._allocator, plan.scratch_bytes, stream)
            except OutOfMemoryError:
                return self._run_checked(addresses, stream)  # which looks for a leaner plan
        try:
            if self._enqueue:
                self._enqueue(stream, (scratch.pointer if scratch else 0, *addresses))
            else:
                call = Call()
                fields = vars(call)
                fields |= self._constants
                self._add_tensors(fields, addresses)
                call.stream = stream
                if scratch:
                    call.scratch = Tensor(scratch, plan.scratch_spec, scratch.pointer)
                plan.launch(call)
        except LibraryError as error:
            error.problem = plan.problem
            raise
        finally:
            if scratch:
                scratch.release()

    def _add_tensors(self, fields: dict[str, Any], addresses: Sequence[int]) -> None:
        memory = DeviceMemory(self._device, 0, _ALL_ADDRESSES)  # one for each would double the time
        for at, (name, spec) in enumerate(self._operands):
            fields[name] = Tensor(memory, spec, addresses[at])

    def _run_checked(self, addresses: Sequence[int], stream: Stream) -> None:
        fields = dict(self._values)
        self._add_tensors(fields, addresses)
        self._plan.run(fields, True, stream, None)
