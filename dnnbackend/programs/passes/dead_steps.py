"""Drops the steps that affect no result and no argument."""

from dnnbackend.programs.listing import Listing, has_reserve
from dnnbackend.programs.target import Target


def drop_dead_steps(listing: Listing, target: Target | None = None) -> Listing:
    needed, kept = {*listing.arguments, *listing.results}, []
    for step in reversed(listing.steps):
        if has_reserve(step) or any(slot.source in needed for slot in step.writes):
            needed.update(slot.source for slot in step.reads)
            kept.append(step)
    return listing.with_steps(reversed(kept))
