"""Does without a concatenation between pointwise steps, as in a rotary embedding.

The step that reads it is cut into a slab for each part. The slabs then run as one bundle.
"""

from collections.abc import Sequence

from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.passes.expressions import (
    Expression,
    bundled,
    formula_of,
    kind_of,
    movable_expressions,
)
from dnnbackend.programs.target import Target
from dnnbackend.programs.views import overlap

_Slab = tuple[slice, ...]


def cut_into_slabs(listing: Listing, target: Target) -> Listing:
    free = movable_expressions(listing, target)
    replacements: dict[int, Sequence[Step]] = {}
    while free:
        last, reader = free.popitem()
        for joined in reader.loads:
            writers = listing.writers[joined.source]
            if not (free.keys() >= set(writers) and _is_only_for(last, joined, listing)):
                continue
            slabs = _slabs(reader, joined, [free[at] for at in writers])
            steps, parts = [each.as_step() for each in slabs], [listing.steps[at] for at in writers]
            if len(set(map(formula_of, steps))) != 1:
                continue
            fused = bundled(steps, [*parts, listing.steps[last]])
            if target.keeps_fusion(fused, [*parts, listing.steps[last]]):
                replacements |= {**dict.fromkeys(writers, ()), last: [fused]}
                free = {at: each for at, each in free.items() if at not in writers}
                break
    return listing.replacing(replacements)


def _is_only_for(last: int, joined: Slot, listing: Listing) -> bool:
    """Whether it is a temporary in parts, whose steps could all be part of the step `last`."""
    reader, name = listing.steps[last], joined.source
    return (
        name in listing.temporaries
        and listing.is_whole(joined)
        and listing.readers[name] == [last]
        and sum(slot.source == name for slot in reader.slots.values()) == 1
        and all(
            kind_of(step := listing.steps[at], listing) == kind_of(reader, listing)
            and len(step.writes) == 1
            and listing.is_unchanged(step.reads, at, last)
            for at in listing.writers[name]
        )
    )


def _slabs(reader: Expression, joined: Slot, parts: Sequence[Expression]) -> list[Expression]:
    """There are none unless the parts are slices that make up `joined`, each element once."""
    slabs = []
    for part in parts:
        [(result, node)] = part.stores.items()
        if (index := _index_of(result, joined)) is None:
            return []
        sliced = reader.loading({slot: slot[index] for slot in reader.loads} | {joined: node})
        slabs.append(Expression({y[index]: value for y, value in sliced.stores.items()}))
    results = [y for part in parts for y in part.stores]
    is_apart = not any(overlap(a, b) for at, a in enumerate(results) for b in results[:at])
    is_all = sum(each.size for each in results) == joined.size
    # One slab must not overwrite what another reads.
    loads = [x for slab in slabs for x in slab.loads]
    overwrites = any(overlap(x, y) for x in loads for y in reader.stores)
    return slabs if is_apart and is_all and not overwrites else []


def _index_of(part: Slot, whole: Slot) -> _Slab | None:
    if part.ndim != whole.ndim:
        return None
    distance = (part.offset - whole.offset) // whole.dtype.itemsize
    index = tuple(
        slice(start := distance // stride, start + size) if size < full else slice(None)
        for size, full, stride in zip(part.shape, whole.shape, whole.strides, strict=True)
    )
    return index if whole[index] == part else None
