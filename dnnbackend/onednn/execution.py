"""Compiles a schedule, and runs it on given addresses."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy

from dnnbackend import Call
from dnnbackend.binding import Owned, as_pointer
from dnnbackend.extend import Slot, ignoring_float_errors
from dnnbackend.onednn.api import ExecArg
from dnnbackend.onednn.descriptors import Description
from dnnbackend.onednn.enums import Setting
from dnnbackend.onednn.schedule import CACHE_LINE, SCRATCH, InNumPy, Place, Primitive, Schedule


def _array(slot: Slot, address: int) -> Any:
    low, high = slot.spec.extent
    memory: Any = (ctypes.c_char * (high - low)).from_address(address + slot.offset + low)
    strides = [step * slot.dtype.itemsize for step in slot.spec.strides]
    return numpy.ndarray(slot.shape, slot.dtype, memory, -low, strides)


class _Arguments:
    """What the steps need for one run. They hold addresses, so a run has them to itself.

    Attributes:
        by_step: The arguments of `dnnl_primitive_execute`, or the arrays of a step in NumPy.
    """

    def __init__(self, schedule: Schedule, primitives: Mapping[Description, Owned]) -> None:
        self._schedule, library = schedule, schedule.library
        self._stream = library.new("stream", "create", library.engine, Setting.STREAM_IN_ORDER)
        self._set_address = library.bare("dnnl_memory_set_data_handle")
        self._memories: list[tuple[Owned, Place]] = []
        self.addresses: Sequence[int] = ()
        self.by_step: list[Sequence[Any]] = [
            self._for_primitive(primitives[step.description], step.places)
            if isinstance(step, Primitive)
            else ()
            for step in schedule.steps
        ]

    def _for_primitive(self, primitive: Owned, places: Mapping[int, Place]) -> Sequence[Any]:
        library, listed = self._schedule.library, (ExecArg * len(places))()
        for entry, (role, place) in zip(listed, places.items(), strict=True):
            memory = library.new("memory", "create", place.format, library.engine, None)
            self._memories.append((memory, place))
            entry.arg, entry.memory = role, memory.address
        return primitive.argument, self._stream.argument, len(listed), listed

    def move_to(self, addresses: Sequence[int]) -> None:
        starts = dict(zip((SCRATCH, *self._schedule.slots), addresses, strict=True))
        starts[SCRATCH] += -starts[SCRATCH] % CACHE_LINE
        for memory, (source, offset, _) in self._memories:
            self._set_address(memory.argument, as_pointer(starts[source] + offset))
        for at, step in enumerate(self._schedule.steps):
            if isinstance(step, InNumPy):
                self.by_step[at] = [_array(slot, starts[slot.source]) for slot in step.slots]
        self.addresses = addresses


class Executable:
    """Threads may share it."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, library = schedule, schedule.library
        descriptions = {s.description for s in schedule.steps if isinstance(s, Primitive)}
        self._primitives = {each: library.new("primitive", "create", each) for each in descriptions}
        self._idle: list[_Arguments] = []
        self._execute = library.bare("dnnl_primitive_execute")

    def run(self, addresses: Sequence[int], call: Call | None) -> None:
        """Takes the address of the scratch, and of each operand. Only steps in NumPy get `call`."""
        try:
            arguments = self._idle.pop()
        except IndexError:
            arguments = _Arguments(self.schedule, self._primitives)
        if addresses != arguments.addresses:  # in a loop, they seldom change
            arguments.move_to(addresses)
        for step, listed in zip(self.schedule.steps, arguments.by_step, strict=True):
            if isinstance(step, InNumPy):
                ignoring_float_errors(partial(step.function, call, *listed))
            elif status := self._execute(*listed):
                raise self.schedule.library.error("dnnl_primitive_execute", status)
        self._idle.append(arguments)
