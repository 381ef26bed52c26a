"""Joins pointwise steps into one, which keeps the values between them out of memory.

A chain grows backwards from its last step, and runs in that one's place. Where it would load any
view of an earlier step's result, it evaluates that step on the same view of its operands.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from dnnbackend.ops.activation import Activation
from dnnbackend.ops.chain import INVERSE_ROOT
from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing, within
from dnnbackend.programs.passes.expressions import (
    Expression,
    Node,
    is_crosswise,
    kind_of,
    movable_expressions,
)
from dnnbackend.programs.target import Target
from dnnbackend.programs.views import moved, overlap

_MOST_OPERANDS = 16  # each costs registers
_MOST_NODES = 64  # and each of these, time to compile
# A step whose result is broadcast is evaluated again for each use. These count instructions.
_SIMPLE_COST, _SPECIAL_COST = 2, 10
_HIDDEN_COST = 14  # for each element, while a GPU waits for memory
_LAUNCH_COST = 1 << 25  # in all, in the time of a launch


@attrs.frozen
class _Chain:
    expression: Expression
    positions: tuple[int, ...]  # of its steps, in order
    repeated_cost: int = 0  # for each element

    @property
    def y(self) -> Slot:
        return next(iter(self.expression.stores))


def fuse_chains(listing: Listing, target: Target) -> Listing:
    free = movable_expressions(listing, target)
    replacements: dict[int, Sequence[Step]] = {}
    while free:
        last, expression = free.popitem()
        chains = list(_grown(_Chain(expression, (last,)), listing, free, replacements))
        for chain in reversed(chains):
            parts = [listing.steps[at] for at in chain.positions]
            fused = chain.expression.as_step(parts)
            if target.keeps_fusion(fused, parts):
                replacements |= {**dict.fromkeys(chain.positions, ()), last: [fused]}
                for at in chain.positions[:-1]:
                    del free[at]
                break
    return listing.replacing(replacements)


def _grown(
    chain: _Chain, listing: Listing, free: Mapping[int, Expression], delayed: Mapping[int, object]
) -> Iterator[_Chain]:
    """Each is longer than the last. The `delayed` steps have joined chains that come later."""
    at = last = chain.positions[-1]
    kind = kind_of(listing.steps[last], listing)
    while (at := _latest_writer(chain.expression.loads, at, listing)) >= 0:
        step = listing.steps[at]
        if at not in free or kind_of(step, listing) != kind:
            continue
        conflicts = _conflicts(step, range(at + 1, last), listing)
        if not all(each in delayed or each in chain.positions for each in conflicts):
            continue
        if longer := _with_step(chain, at, free[at], listing):
            yield (chain := longer)


def _latest_writer(slots: Iterable[Slot], before: int, listing: Listing) -> int:
    """The last step before that position that writes some of these very elements, or else -1."""
    latest = -1
    for slot in slots:
        writers = reversed(within(listing.writers[slot.source], range(latest + 1, before)))
        latest = next((at for at in writers if _meets(slot, listing.steps[at].writes)), latest)
    return latest


def _conflicts(step: Step, span: range, listing: Listing) -> Iterator[int]:
    """The steps of the span that it cannot change places with."""
    for slot in step.slots.values():
        writers = within(listing.writers[slot.source], span)
        yield from (at for at in writers if _meets(slot, listing.steps[at].writes))
    for slot in step.writes:
        readers = within(listing.readers[slot.source], span)
        yield from (at for at in readers if _meets(slot, listing.steps[at].reads))


def _meets(slot: Slot, others: Iterable[Slot]) -> bool:
    return any(overlap(slot, other) for other in others)


def _with_step(chain: _Chain, at: int, earlier: Expression, listing: Listing) -> _Chain | None:
    [result] = earlier.stores
    views = [slot for slot in chain.expression.loads if overlap(slot, result)]
    values = {view: node for view in views if (node := _value_at(view, earlier, listing))}
    if not views or len(values) < len(views) or any(is_crosswise(v, chain.y) for v in views):
        return None
    stores = dict(chain.expression.loading(values).stores)
    readers = listing.readers[result.source]
    if not (listing.is_value(result) and set(readers) <= set(chain.positions)):
        whole = (v for v in views if v.size == result.size and not v.spec.overlaps_itself())
        if (view := next(whole, None)) is None:
            return None
        stores.setdefault(view, values[view])  # unless a later step overwrites it
    repeats = len(views) - (chain.y.size <= result.size)
    cost = chain.repeated_cost + repeats * sum(map(_cost, earlier.nodes))
    longer = _Chain(Expression(stores), (at, *chain.positions), cost)
    return longer if _is_worthwhile(longer) and _is_race_free(longer.expression) else None


def _value_at(view: Slot, earlier: Expression, listing: Listing) -> Node | None:
    """What a load of this view of its result gives, if strides can express that."""
    [(result, node)] = earlier.stores.items()
    if view == result:
        return node
    if not listing.is_whole(result) or view.dtype != result.dtype:
        return None
    loads = {slot: new for slot in earlier.loads if (new := moved(view, result, slot))}
    return earlier.loading(loads).stores[result] if len(loads) == len(earlier.loads) else None


def _cost(node: Node) -> int:
    is_special = isinstance(node.function, Activation) or node.function in ("divide", INVERSE_ROOT)
    return _SPECIAL_COST if is_special else _SIMPLE_COST


def _is_worthwhile(chain: _Chain) -> bool:
    expression = chain.expression
    return (
        len(expression.loads) + len(expression.stores) <= _MOST_OPERANDS
        and len(expression.nodes) <= _MOST_NODES
        and chain.repeated_cost <= max(_HIDDEN_COST, _LAUNCH_COST // chain.y.size)
    )


def _is_race_free(expression: Expression) -> bool:
    """Whether what one position stores is never loaded or stored by another."""
    slots = [*expression.loads, *expression.stores]
    return not any(y != other and overlap(y, other) for y in expression.stores for other in slots)
