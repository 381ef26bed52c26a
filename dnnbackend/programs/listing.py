"""A program before it is planned: its steps, and the buffers that their slots are views of."""

import bisect
import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Self

import attrs
import numpy

from dnnbackend.locks import cached_property
from dnnbackend.planning.lowerings.writer import StepWriter
from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.views import is_dense
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor

Replacements = Mapping[int, Sequence[Step]]  # what takes the place of the step at each position


@attrs.frozen(slots=False, eq=False)
class Listing:
    """Each pass takes one and gives another. A step may read and write any views of buffers.

    Temporaries and results are dense: they have no gaps, though their axes may be in any order.
    Only temporaries are the passes' to move, to lay out differently, or to do without.
    """

    steps: tuple[Step, ...]
    arguments: Mapping[str, TensorSpec]
    results: Mapping[str, TensorSpec]
    constants: Mapping[str, Tensor]
    temporaries: Mapping[str, TensorSpec]
    alignment: int

    def writer(self) -> StepWriter:
        return StepWriter(self.alignment)

    def with_steps(self, steps: Iterable[Step], *writers: StepWriter) -> Self:
        """A listing of these steps, which may use the writers' temporaries too."""
        steps, temporaries = tuple(steps), dict(self.temporaries)
        for writer in writers:
            temporaries |= writer.temporaries
        used = {slot.source for step in steps for slot in step.slots.values()}
        return attrs.evolve(
            self,
            steps=steps,
            constants={name: each for name, each in self.constants.items() if name in used},
            temporaries={name: each for name, each in temporaries.items() if name in used},
        )

    def replacing(self, replacements: Replacements, *writers: StepWriter) -> Self:
        steps = (new for at, old in enumerate(self.steps) for new in replacements.get(at, [old]))
        return self.with_steps(steps, *writers)

    def with_fixed_steps_first(self) -> Self:
        return self.with_steps(sorted(self.steps, key=lambda step: not self.is_fixed(step)))

    # The flow of data. Steps are named by their positions.

    def _positions(self, slots: Iterable[list[Slot]]) -> Mapping[str, list[int]]:
        positions = collections.defaultdict(list)
        for at, listed in enumerate(slots):
            for name in {slot.source for slot in listed}:
                positions[name].append(at)
        return positions

    @cached_property
    def readers(self) -> Mapping[str, list[int]]:
        """For any buffer, the steps that read some of it."""
        return self._positions(step.reads for step in self.steps)

    @cached_property
    def writers(self) -> Mapping[str, list[int]]:
        """For any buffer, the steps that write some of it."""
        return self._positions(step.writes for step in self.steps)

    def is_whole(self, slot: Slot) -> bool:
        """Whether it is every element of a temporary or a result, each once, in any shape."""
        spec = self.temporaries.get(slot.source) or self.results.get(slot.source)
        is_all = spec is not None and (slot.dtype, slot.nbytes) == (spec.dtype, spec.nbytes)
        return is_all and slot.size > 0 and is_dense(slot.spec)

    def is_value(self, slot: Slot) -> bool:
        """Whether it is the whole of a temporary that just one step writes."""
        is_whole = slot.source in self.temporaries and self.is_whole(slot)
        return is_whole and len(self.writers[slot.source]) == 1

    def sole_reader(self, slot: Slot) -> int | None:
        """For a value that only one later step reads, that step."""
        readers = self.readers[slot.source]
        if self.is_value(slot) and len(readers) == 1 and readers > self.writers[slot.source]:
            return readers[0]
        return None

    def is_unchanged(self, slots: Iterable[Slot], after: int, before: int) -> bool:
        """Whether no step between these two writes to the slots' buffers."""
        span = range(after + 1, before)
        return not any(within(self.writers[slot.source], span) for slot in slots)

    @cached_property
    def fixed(self) -> frozenset[str]:
        """The constants, and the temporaries that depend on nothing else. No argument affects them.

        Nothing that is not fixed reads one before its last write, so all can be computed first.
        """
        fixed = {*self.constants, *self.temporaries}
        while True:
            varying = set()
            for at, step in enumerate(self.steps):
                sources = {slot.source for slot in step.slots.values()}
                if has_reserve(step) or not fixed.issuperset(sources):
                    rest = range(at, len(self.steps))
                    written_later = {n for n in sources if within(self.writers[n], rest)}
                    varying |= fixed & written_later
                    fixed -= written_later
            if not varying:
                return frozenset(fixed)

    def is_fixed(self, step: Step) -> bool:
        return all(slot.source in self.fixed for slot in step.slots.values())


def within(positions: list[int], span: range) -> list[int]:
    """Those of some sorted positions that are in the span."""
    start, stop = (bisect.bisect_left(positions, each) for each in (span.start, span.stop))
    return positions[start:stop]


def work_of(step: Step) -> Hashable:
    """The same for two steps only if they would give the same results from the same data."""
    return step.problem, step.algorithm, _contents(tuple(step.values.items()))


def _contents(value: object) -> Hashable:
    """Another package's launch value may be anything, and `repr` need not show all of it."""
    if isinstance(value, tuple | list):
        return tuple(map(_contents, value))
    if isinstance(value, numpy.ndarray | numpy.generic):
        return value.dtype, value.shape, value.tobytes()
    return repr(value) if isinstance(value, int | float | str | None) else object()


def has_reserve(step: Step) -> bool:
    """Such a step passes state to another outside its slots, so it stays as it is."""
    return step.values.get("reserve") is not None
