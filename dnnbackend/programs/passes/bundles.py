"""Runs independent pointwise steps of one form as a single step, whatever their shapes.

With live weights, hundreds of small steps derive from the weights in every call.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence

from dnnbackend.ops.chain import ChainProblem
from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.passes.expressions import bundled, expression_of, formula_of, runs_chains
from dnnbackend.programs.target import Target
from dnnbackend.programs.views import overlap

_Entry = tuple[Step, Step | None]  # a step, and the same as a chain if it can be one


def bundle_steps(listing: Listing, target: Target) -> Listing:
    """Fixed steps all move to the start. Others move only among their pointwise neighbours."""
    if not runs_chains(target):
        return listing
    steps = [step for step in listing.steps if listing.is_fixed(step)]
    if not target.is_frozen:
        steps = list(_in_bundles([(step, _as_chain(step)) for step in steps], target))
    varying = ((step, _as_chain(step)) for step in listing.steps if not listing.is_fixed(step))
    for is_pointwise, run in itertools.groupby(varying, lambda entry: entry[1] is not None):
        entries = list(run)
        steps += _in_bundles(entries, target) if is_pointwise else (step for step, _ in entries)
    return listing.with_steps(steps)


def _as_chain(step: Step) -> Step | None:
    if isinstance(step.problem, ChainProblem):
        return step
    expression = expression_of(step)
    return expression.as_step() if expression else None


def _levels(steps: Sequence[Step]) -> Iterator[int]:
    """For each step, the length of the longest line of others that must run before it."""
    reads = collections.defaultdict[str, list[tuple[Slot, int]]](list)
    writes = collections.defaultdict[str, list[tuple[Slot, int]]](list)
    for step in steps:
        pairs = [(slot, writes[slot.source]) for slot in step.slots.values()]
        pairs += [(slot, reads[slot.source]) for slot in step.writes]
        before = (level for slot, uses in pairs for other, level in uses if overlap(slot, other))
        yield (own := max(before, default=-1) + 1)
        for slot in step.reads:
            reads[slot.source].append((slot, own))
        for slot in step.writes:
            writes[slot.source].append((slot, own))


def _in_bundles(entries: Sequence[_Entry], target: Target) -> Iterator[Step]:
    groups = collections.defaultdict[tuple[int, Hashable], list[_Entry]](list)
    for level, (step, chain) in zip(_levels([step for step, _ in entries]), entries, strict=True):
        rule = target.planner.ruling(step.problem).number
        groups[level, chain and (formula_of(chain), rule)].append((step, chain))
    for key in sorted(groups, key=lambda key: key[0]):
        steps, chains = [step for step, _ in groups[key]], [c for _, c in groups[key] if c]
        bundle = bundled(chains, steps) if len(chains) > 1 else None
        if bundle and target.may_replace(bundle, *steps) and target.is_direct(bundle):
            yield bundle
        else:
            yield from steps
