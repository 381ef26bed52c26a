"""The intermediate form of lowerings and programs: a list of problems, over views of buffers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs

from dnnbackend.ops.problem import Problem
from dnnbackend.planning.compiled import Compiled
from dnnbackend.planning.runner import Call, Launch, Packing
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor
from dnnbackend.runtime.views import Viewable


@attrs.frozen
class Slot(Viewable):
    """A tensor that exists only at launch: `offset` bytes into the buffer named `source`.

    It has a `spec`, a `shape` and a `dtype`. Indexing, `permute` and `reshape` give views.
    """

    source: str
    offset: int
    spec: TensorSpec
    alignment: int

    def _view(self, shape: Shape, strides: Shape | None, byte_offset: int = 0) -> Self:
        aligned = self.spec.aligned and byte_offset % self.alignment == 0
        spec = TensorSpec(shape, self.dtype, strides, aligned)
        return attrs.evolve(self, offset=self.offset + byte_offset, spec=spec)

    def strided(self, sizes: Sequence[int], strides: Sequence[int], start: int = 0) -> Self:
        """Any view from element `start` on, without its axes of size 1."""
        axes = [axis for axis in zip(sizes, strides, strict=True) if axis[0] > 1] or [(1, 1)]
        shape, steps = zip(*axes, strict=True)
        return self._view(shape, steps, start * self.dtype.itemsize)

    def pieces(self, dtype: DType) -> Self:
        """A view of each element's bits as narrower integers, along a new last axis."""
        count = self.dtype.itemsize // dtype.itemsize
        strides = *(count * step for step in self.strides), 1
        spec = TensorSpec((*self.shape, count), dtype, strides, self.spec.aligned)
        return attrs.evolve(self, spec=spec)


@attrs.frozen
class Passed:
    """Stands for the outer call's launch value of this name."""

    name: str


@attrs.frozen
class Step:
    """A problem, with a slot for each operand, and its launch values."""

    problem: Problem
    slots: Mapping[str, Slot]
    values: Mapping[str, Any]
    algorithm: str | None = None  # pinned by the caller
    replaces: tuple[str, ...] = ()  # in a program, the calls whose work it does
    packing: Packing | None = None  # in a frozen program; that operand's slot is then packed

    @property
    def reads(self) -> list[Slot]:
        return [self.slots[name] for name in (*self.problem.input_names, *self.problem.updated)]

    @property
    def writes(self) -> list[Slot]:
        names = dict.fromkeys(self.problem.output_names + self.problem.updated)
        return [self.slots[name] for name in names]

    def with_slots(self, changed: Mapping[str, Slot], **fields: Any) -> Self:
        """The same step with these slots, and these fields of its problem, replaced or added."""
        slots, problem = {**self.slots, **changed}, self.problem
        output = slots[problem.output_names[0]]
        in_place = any(slots.get(name) == output for name in problem.op.reusable)
        specs = {name: slot.spec for name, slot in changed.items()}
        problem = problem.with_operands(specs, in_place=in_place, **fields)
        return attrs.evolve(self, problem=problem, slots=slots)


def scratch_for_steps(
    compiled: Sequence[Compiled], temporary_bytes: int
) -> Callable[[Mapping[str, Any]], int] | None:
    """`Runner.scratch_for` for a list of steps. Each is given the outer call's values."""
    if not any(each.scratch_for for each in compiled):
        return None
    return lambda values: (
        temporary_bytes + max(each.scratch_spec_for(values).nbytes for each in compiled)
    )


_StepLaunch = Callable[[Mapping[str, Any]], None]  # of the outer call's attributes


def _by_addresses(step: Step, compiled: Compiled, scratch_offset: int) -> _StepLaunch:
    """This builds no tensors, which on the CPU can take as long as a small step."""
    slots, enqueue = [step.slots[name] for name in step.problem.operands], compiled.enqueue
    places = [("scratch", scratch_offset), *((slot.source, slot.offset) for slot in slots)]
    assert enqueue is not None
    return lambda outer: enqueue(
        outer["stream"], tuple([outer[source].pointer + offset for source, offset in places])
    )


def _by_call(step: Step, compiled: Compiled, scratch_offset: int) -> _StepLaunch:
    constants = {**compiled.blank_call, **step.values}
    passed = [(name, v.name) for name, v in step.values.items() if isinstance(v, Passed)]
    places = [(name, s.source, s.offset, s.spec) for name, s in step.slots.items()]

    def launch(outer: Mapping[str, Any]) -> None:
        inner = {**constants, "stream": outer["stream"]}
        for name, source in passed:
            inner[name] = outer[source]
        for name, source, offset, spec in places:
            base = outer[source]
            inner[name] = Tensor(base.memory, spec, base.pointer + offset)
        if compiled.scratch_bytes:
            scratch, spec = outer["scratch"], compiled.scratch_spec_for(inner)
            inner["scratch"] = Tensor(scratch.memory, spec, scratch.pointer + scratch_offset)
        compiled.launch(Call(**inner))

    return launch


def launch_steps(
    steps: Sequence[Step], compiled: Sequence[Compiled], temporary_bytes: int
) -> Launch:
    """One launch for all the steps. They share the scratch that follows the temporaries."""
    launches = [
        (_by_addresses if each.enqueue else _by_call)(step, each, temporary_bytes)
        for step, each in zip(steps, compiled, strict=True)
    ]

    def launch(call: Call) -> None:
        outer = vars(call)
        for each in launches:
            each(outer)

    return launch
