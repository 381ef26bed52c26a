"""Compiles a schedule, and runs it on given addresses."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from dnnbackend import Call
from dnnbackend.binding import Owned, as_pointer
from dnnbackend.extend import Slot
from dnnbackend.onednn.api import ExecArg
from dnnbackend.onednn.enums import Setting
from dnnbackend.onednn.schedule import CACHE_LINE, SCRATCH, InNumPy, Primitive, Schedule


class _Memory(NamedTuple):
    handle: Owned
    source: int  # its position among the addresses
    offset: int


class _Arguments:
    """What oneDNN needs for one run. These hold addresses, so a run has them to itself."""

    def __init__(self, schedule: Schedule, primitives: dict[int, Owned]) -> None:
        library, sources = schedule.library, [SCRATCH, *schedule.slots]
        self.stream = library.new("stream", "create", library.engine, Setting.STREAM_IN_ORDER)
        self.addresses: Sequence[int] = ()
        self.memories: list[_Memory] = []
        self.calls: list[Any] = []  # for each step, the arguments of `dnnl_primitive_execute`
        for step in schedule.steps:
            if isinstance(step, InNumPy):
                self.calls.append(None)
                continue
            listed = (ExecArg * len(step.places))()
            for entry, (role, place) in zip(listed, step.places.items(), strict=True):
                handle = library.new("memory", "create", place.format, library.engine, None)
                self.memories.append(_Memory(handle, sources.index(place.source), place.offset))
                entry.arg, entry.memory = role, handle.address
            primitive = primitives[id(step.description)]
            self.calls.append((primitive.argument, self.stream.argument, len(listed), listed))


def _array(slot: Slot, address: int) -> Any:
    low, high = slot.spec.extent
    memory: Any = (ctypes.c_char * (high - low)).from_address(address + slot.offset + low)
    strides = [step * slot.dtype.itemsize for step in slot.spec.strides]
    return numpy.ndarray(slot.shape, slot.dtype, memory, -low, strides)


class Executable:
    """Threads may share it."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, library = schedule, schedule.library
        descriptions = {s.description for s in schedule.steps if isinstance(s, Primitive)}
        self._primitives = {id(d): library.new("primitive", "create", d) for d in descriptions}
        self._idle: list[_Arguments] = []
        self._execute: Callable[..., int] = library.bare("dnnl_primitive_execute")
        self._set_address: Callable[..., int] = library.bare("dnnl_memory_set_data_handle")

    def run(self, addresses: Sequence[int], call: Call | None) -> None:
        """Takes the address of the scratch, and of each operand. Only steps in NumPy get `call`."""
        try:
            arguments = self._idle.pop()
        except IndexError:
            arguments = _Arguments(self.schedule, self._primitives)
        if addresses != arguments.addresses:  # a program's steps keep theirs
            starts = self._starts(addresses)
            for handle, source, offset in arguments.memories:
                self._set_address(handle.argument, as_pointer(starts[source] + offset))
            arguments.addresses = addresses
        for step, listed in zip(self.schedule.steps, arguments.calls, strict=True):
            if isinstance(step, InNumPy):
                self._in_numpy(step, addresses, call)
            elif status := self._execute(*listed):
                raise self.schedule.library.error("dnnl_primitive_execute", status)
        self._idle.append(arguments)

    @staticmethod
    def _starts(addresses: Sequence[int]) -> Sequence[int]:
        return addresses[0] + -addresses[0] % CACHE_LINE, *addresses[1:]

    def _in_numpy(self, step: InNumPy, addresses: Sequence[int], call: Call | None) -> None:
        starts = dict(zip([SCRATCH, *self.schedule.slots], self._starts(addresses), strict=True))
        with numpy.errstate(all="ignore"):
            step.function(call, *(_array(slot, starts[slot.source]) for slot in step.slots))
