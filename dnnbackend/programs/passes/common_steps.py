"""Computes a step only once, where it is repeated on the same data."""

import collections
from collections.abc import Hashable

import attrs

from dnnbackend.planning.steps import Step
from dnnbackend.programs.listing import Listing, has_reserve, work_of
from dnnbackend.programs.target import Target


def share_common_steps(listing: Listing, target: Target) -> Listing:
    kept, names, writes = [], dict[str, str](), collections.Counter[str]()
    earlier: dict[Hashable, Step] = {}
    for step in listing.steps:
        slots = {
            name: attrs.evolve(slot, source=names[slot.source])
            for name, slot in step.slots.items()
            if slot.source in names
        }
        step = attrs.evolve(step, slots={**step.slots, **slots}) if slots else step
        is_pure = not (step.problem.updated or has_reserve(step))
        if is_pure and all(map(listing.is_value, step.writes)):
            contents = [(slot, writes[slot.source]) for slot in step.reads]
            key = work_of(step), *contents
            if (first := earlier.setdefault(key, step)) is not step:
                for own, shared in zip(step.writes, first.writes, strict=True):
                    names[own.source] = shared.source
                continue
        kept.append(step)
        writes.update(slot.source for slot in step.writes)
    return listing.with_steps(kept)
