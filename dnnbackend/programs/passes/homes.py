"""Keeps a buffer's contents in several layouts, and copies between them only when it must.

Each of those copies of the buffer is called a home.
"""

import collections
import functools
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.views import dense_in_order, is_dense, merged_axes, moved
from dnnbackend.runtime.spec import TensorSpec

Order = tuple[int, ...]  # of axes in memory, outermost first


class Rearranged(NamedTuple):
    """A dense buffer's elements where the function had them, and where they go."""

    old: TensorSpec
    new: TensorSpec


Home = Rearranged | None  # None is the buffer itself


def long_axes(slot: Slot) -> set[int]:
    """The axes whose place in the order matters."""
    return {axis for axis, size in enumerate(slot.shape) if size > 1 and slot.strides[axis]}


def is_in_order(slot: Slot, order: Order) -> bool:
    axes = long_axes(slot)
    strides = [abs(slot.strides[axis]) for axis in order if axis in axes]
    return strides == sorted(strides, reverse=True)


@functools.lru_cache(256)
def _rearranged(whole: TensorSpec, order: Order) -> Home:
    home = Rearranged(*merged_axes(whole, dense_in_order(whole, order)))
    return home if home.old.rank > 1 else None


@functools.lru_cache(1024)
def _moved(view: Slot, home: Rearranged) -> Slot | None:
    whole, place = (attrs.evolve(view, offset=0, spec=spec) for spec in home)
    return moved(view, whole, place)


def view_in(slot: Slot, home: Home) -> Slot | None:
    """Where its elements are in that home, if strides can say so. It keeps its buffer's name."""
    if home is None:
        return slot
    view = _moved(Slot("", slot.offset, slot.spec, slot.alignment), home)
    return view and Slot(slot.source, view.offset, view.spec, view.alignment)


class Homes:
    """Writes a listing's steps anew, with each operand in a home of the caller's choice."""

    def __init__(self, listing: Listing) -> None:
        self.writer = listing.writer()
        self.conversions: list[tuple[str, Step]] = []  # each copy between homes, with its buffer
        self._alignment = listing.alignment
        given = {**listing.arguments, **{n: each.spec for n, each in listing.constants.items()}}
        self.specs = {**given, **listing.results, **listing.temporaries}
        # For each buffer, the names of the homes that are up to date. The first was written last.
        self.current = collections.defaultdict[str, dict[Home, str]](dict)
        self.current.update({name: {None: name} for name in given})

    def is_whole(self, slot: Slot) -> bool:
        spec = self.specs[slot.source]
        return slot.size > 0 and slot.nbytes == spec.nbytes and is_dense(slot.spec)

    def in_order(self, slot: Slot, order: Order) -> Home:
        """A home that would put the slot's axes in this order, or else the buffer itself."""
        spec = self.specs[slot.source]
        whole = slot.spec if self.is_whole(slot) else spec
        can_move = whole.size and whole.rank == len(order) and is_dense(spec)
        return _rearranged(whole, order) if can_move else None

    def add(self, step: Step, homes: Mapping[str, Home]) -> None:
        """`homes` is by operand, and must be the same for all that are written to one buffer."""
        problem, slots, written = step.problem, {}, {}
        for name in problem.operands:
            slot, home = step.slots[name], homes[name]
            if name in (*problem.input_names, *problem.updated) or not self.is_whole(slot):
                source = self.update(slot.source, home)
            else:
                source = self._name(slot.source, home)
            view = view_in(slot, home)
            assert view is not None
            slots[name] = Slot(source, view.offset, view.spec, view.alignment)
            if name in (*problem.output_names, *problem.updated):
                written[slot.source] = {home: source}
        self.current.update(written)
        self.writer.steps.append(step if slots == step.slots else step.with_slots(slots))

    def update(self, buffer: str, home: Home) -> str:
        """Brings a home up to date, and gives its name."""
        current = self.current[buffer]
        if home not in current:
            name = self._name(buffer, home)
            if current and not self._copy(buffer, next(iter(current)), home, name):
                self.update(buffer, None)
                self._copy(buffer, None, home, name)
            current[home] = name
        return current[home]

    def _name(self, buffer: str, home: Home) -> str:
        if home is None:
            return buffer
        return self.current[buffer].get(home) or self.writer.temporary(home.new).source

    def _copy(self, buffer: str, source: Home, target: Home, name: str) -> bool:
        """It fails if no shape is a view of both homes, which is never so of the buffer itself."""
        for home in filter(None, (source, target)):
            old = home.old
            spec = TensorSpec(old.shape, old.dtype, old.strides, self.specs[buffer].aligned)
            whole = Slot(buffer, 0, spec, self._alignment)
            if (x := view_in(whole, source)) and (y := view_in(whole, target)):
                x = attrs.evolve(x, source=self.current[buffer][source])
                self.writer.copy(x, attrs.evolve(y, source=name))
                self.conversions.append((buffer, self.writer.steps[-1]))
                return True
        return False
