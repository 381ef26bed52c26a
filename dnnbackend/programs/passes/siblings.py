"""Merges linear layers that read the same input, such as attention's three, into one product."""

import collections
from collections.abc import Hashable, Mapping, Sequence

import attrs

from dnnbackend.ops.linear import LinearProblem
from dnnbackend.planning.lowerings.writer import StepWriter
from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.target import LAUNCH_BYTES, Target
from dnnbackend.programs.views import moved
from dnnbackend.runtime.spec import TensorSpec


def merge_sibling_linears(listing: Listing, target: Target) -> Listing:
    """It saves launches, which only a GPU feels. Joining the weights copies them."""
    if target.planner.device.is_host:
        return listing
    listing = listing.with_fixed_steps_first()  # so that all the weights are ready for the first
    replacements: dict[int, Sequence[Step]] = {}
    writers = []
    for positions in _families(listing):
        writer, weights = listing.writer(), (listing.steps[at].slots["w"] for at in positions)
        saved_bytes = (len(positions) - 1) * LAUNCH_BYTES
        if not target.is_frozen and sum(w.nbytes for w in weights) > saved_bytes:
            continue
        if changes := _merged(positions, listing, replacements, writer, target):
            replacements |= changes
            writers.append(writer)
    return listing.replacing(replacements, *writers)


def _families(listing: Listing) -> list[list[int]]:
    families = collections.defaultdict[Hashable, list[int]](list)
    for at, step in enumerate(listing.steps):
        problem, slots = step.problem, step.slots
        if not isinstance(problem, LinearProblem) or problem.kind != "forward":
            continue
        weights = (slot for name, slot in slots.items() if name in ("w", "bias"))
        if listing.is_fixed(step) or any(slot.source not in listing.fixed for slot in weights):
            continue
        if "side_input" not in slots and listing.is_value(slots["y"]):
            writes_so_far = sum(each < at for each in listing.writers[slots["x"].source])
            families[slots["x"], writes_so_far, problem.activation].append(at)
    return [positions for positions in families.values() if len(positions) > 1]


def _merged(
    positions: list[int],
    listing: Listing,
    replaced: Mapping[int, Sequence[Step]],
    writer: StepWriter,
    target: Target,
) -> dict[int, Sequence[Step]] | None:
    """The replacements for the siblings and for their readers, which get slices of one result."""
    siblings = [listing.steps[at] for at in positions]
    readers = {at for each in siblings for at in listing.readers[each.slots["y"].source]}
    if not replaced.keys().isdisjoint([*positions, *readers]):
        return None
    x, count = siblings[0].slots["x"], sum(each.slots["w"].shape[0] for each in siblings)
    shapes = {"w": (count, x.shape[-1]), "y": (*x.shape[:-1], count)}
    if any("bias" in each.slots for each in siblings):
        shapes["bias"] = (count,)
    joined = {name: writer.temporary(TensorSpec(shape, x.dtype)) for name, shape in shapes.items()}
    places, start = {}, 0
    for slots in (each.slots for each in siblings):
        own = slice(start, start := start + slots["w"].shape[0])
        writer.copy(slots["w"], joined["w"][own])
        if "bias" in slots:
            writer.copy(slots["bias"], joined["bias"][own])
        elif "bias" in joined:
            writer.fill(joined["bias"][own])
        places[slots["y"].source] = slots["y"], joined["y"][..., own]
    replaces = tuple(name for each in siblings for name in each.replaces)
    merged = attrs.evolve(siblings[0].with_slots(joined), replaces=replaces)
    changes: dict[int, Sequence[Step]] = dict.fromkeys(positions, ())
    changes[positions[0]] = [*writer.steps, merged]
    for at in readers:
        if (reader := _reading(listing.steps[at], places, target)) is None:
            return None
        changes[at] = [reader]
    return (
        changes if target.can_run(*writer.steps) and target.keeps_merger(merged, siblings) else None
    )


def _reading(step: Step, places: Mapping[str, tuple[Slot, Slot]], target: Target) -> Step | None:
    views = {n: moved(s, *places[s.source]) for n, s in step.slots.items() if s.source in places}
    if len(slots := {name: view for name, view in views.items() if view}) < len(views):
        return None
    new = step.with_slots(slots)
    return new if target.is_no_slower(new, step) else None
