"""Gives a buffer's earlier contents a temporary of their own, where a step overwrites them all.

A call that is in place then looks like any other to the later passes.
"""

import attrs

from dnnbackend.planning.steps import Slot
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.target import Target


def rename_overwritten(listing: Listing, target: Target) -> Listing:
    """It goes backwards, so that a result's last contents keep their name."""
    writer, steps, names = listing.writer(), [], dict[str, str]()
    specs = {**listing.temporaries, **listing.results}

    def renamed(slot: Slot) -> Slot:
        return attrs.evolve(slot, source=names[slot.source]) if slot.source in names else slot

    for at, step in reversed(list(enumerate(listing.steps))):
        problem, before = step.problem, dict(names)
        slots = {name: renamed(slot) for name, slot in step.slots.items()}
        for slot in (step.slots[n] for n in problem.output_names if n not in problem.updated):
            if listing.is_whole(slot) and listing.writers[slot.source][0] < at:
                names[slot.source] = writer.temporary(specs[slot.source]).source
        if names != before:
            apart = step.with_slots(
                slots | {n: renamed(step.slots[n]) for n in problem.input_names}
            )
            if apart.problem == problem or target.may_replace(apart, step):
                steps.append(apart)
                continue
            names = before
        steps.append(attrs.evolve(step, slots=slots))
    return listing.with_steps(reversed(steps), writer)
