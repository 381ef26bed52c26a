"""A fast path around `Plan.run` for the usual call, since host time often limits a network."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from dnnbackend.arguments import as_function, as_instance
from dnnbackend.errors import LibraryError
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.runtime import captures
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

Addresses = tuple[int, ...]  # of the scratch, and then of each operand in the problem's order
Shortcut = Callable[[Sequence[Any], Stream | None], Tensor | None]


class AddressLaunch:
    """A launch that needs nothing of its call but the stream and the addresses.

    Args:
        problem: What it solves.
        enqueue: Takes the stream, and the addresses of the scratch and of `problem.operands`.
    """

    def __init__(self, problem: Problem, enqueue: Callable[[Stream, Addresses], None]) -> None:
        as_instance("problem", problem, Problem)  # type: ignore[type-abstract]
        self.enqueue = as_function("enqueue", enqueue)
        names = "scratch", *problem.operands
        self._addresses = operator.attrgetter(*[f"{name}.pointer" for name in names])

    def __call__(self, call: Call) -> None:
        self.enqueue(call.stream, self._addresses(call))


def shortcut(
    problem: Problem, runner: Runner, device: Device, allocator: Allocator
) -> Shortcut | None:
    """The fast path, if the runner allows one. It takes the inputs and the stream.

    It returns the new result. If the call needs any check, stream ordering or recording, it does
    nothing and returns None, and `Plan.run` handles the call.
    """
    result, returns_tuple = problem.outputs[0], problem.op.result is not None
    is_simple = result.is_plain and not (returns_tuple or problem.updated or runner.scratch_bytes)
    if not (is_simple and isinstance(runner.launch, AddressLaunch)):
        return None
    enqueue, allocate = device.bound(runner.launch.enqueue), DeviceMemory.allocate
    specs, nbytes = list(enumerate(problem.inputs)), result.nbytes
    default_stream = device.default_stream

    def run(inputs: Sequence[Any], stream: Stream | None) -> Tensor | None:
        stream = default_stream if stream is None else device.resolve_stream(stream)
        if len(inputs) != len(specs) or captures.recorders or stream.shared:
            return None
        addresses: Addresses = (0,)
        for at, spec in specs:
            each = inputs[at]
            # A stream in `users` is on the right device, and already follows the last write.
            if type(each) is not Tensor or each.spec is not spec or stream not in each.memory.users:
                return None
            addresses += (each.pointer,)
        memory = allocate(allocator, nbytes, stream)
        try:
            enqueue(stream, addresses + (memory.pointer,))  # noqa: RUF005, as unpacking is slower
        except LibraryError as error:
            error.problem = problem
            raise
        return Tensor(memory, result, memory.pointer)

    return run
