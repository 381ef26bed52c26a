"""Places temporaries in one block of scratch. Two share memory if their lifetimes do not meet."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from dnnbackend.planning.steps import Slot, Step
from dnnbackend.runtime.regions import aligned_size


class Placement(NamedTuple):
    steps: tuple[Step, ...]  # whose temporaries are now views of the buffer "scratch"
    nbytes: int


class _Placed(NamedTuple):
    start: int
    end: int
    lifetime: range


def _lifetimes(steps: Sequence[Step], sizes: Mapping[str, int]) -> dict[str, range]:
    """From the first step that names each temporary to the last. An unused one still needs room."""
    lifetimes: dict[str, range] = {}
    for at, step in enumerate(steps):
        for name in (slot.source for slot in step.slots.values() if slot.source in sizes):
            lifetimes[name] = range(lifetimes[name].start if name in lifetimes else at, at + 1)
    return dict.fromkeys(sizes, range(0)) | lifetimes


def _lowest_gap(nbytes: int, lifetime: range, placed: Sequence[_Placed]) -> int:
    start = 0
    alive = (
        each
        for each in placed
        if each.lifetime.start < lifetime.stop and lifetime.start < each.lifetime.stop
    )
    for other in sorted(alive, key=lambda each: each.start):
        if start + nbytes <= other.start:
            break
        start = max(start, other.end)
    return start


def place(steps: Sequence[Step], sizes: Mapping[str, int]) -> Placement:
    """`sizes` has the bytes of each temporary, by name. The largest are placed first."""
    lifetimes, placed = _lifetimes(steps, sizes), dict[str, _Placed]()
    for name in sorted(lifetimes, key=lambda name: -sizes[name]):
        nbytes = aligned_size(sizes[name])
        start = _lowest_gap(nbytes, lifetimes[name], list(placed.values()))
        placed[name] = _Placed(start, start + nbytes, lifetimes[name])

    def in_scratch(slot: Slot) -> Slot:
        if slot.source not in placed:
            return slot
        return Slot("scratch", placed[slot.source].start + slot.offset, slot.spec, slot.alignment)

    moved = (
        attrs.evolve(step, slots={name: in_scratch(slot) for name, slot in step.slots.items()})
        for step in steps
    )
    return Placement(tuple(moved), max((each.end for each in placed.values()), default=0))
