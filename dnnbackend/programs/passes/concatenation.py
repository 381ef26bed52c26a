"""Turns each concatenation into copies to slices, which `drop_copies` then has written in place.

One that starts with all the parts of an earlier one copies that one's result in their place. A list
that grows and is joined again and again, as in DenseNet, then ends up in a single buffer.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator

from dnnbackend.ops.composite import ConcatenateProblem
from dnnbackend.planning.steps import Slot
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.target import Target


def split_concatenations(listing: Listing, target: Target) -> Listing:
    writer, writes = listing.writer(), collections.Counter[str]()
    numbers = collections.defaultdict[Hashable, int](itertools.count().__next__)
    joined: dict[int, Slot] = {}  # by the number of its list of parts

    def prefixes(parts: list[Slot], axis: int) -> Iterator[int]:
        number = numbers[axis]
        for part in parts:
            yield (number := numbers[number, part, writes[part.source]])

    for step in listing.steps:
        problem = step.problem
        is_ruled = isinstance(problem, ConcatenateProblem) and target.planner.ruling(problem).number
        if not isinstance(problem, ConcatenateProblem) or is_ruled or step.algorithm:
            writer.steps.append(step)
        else:
            parts, y = [step.slots[name] for name in problem.input_names], step.slots["y"]
            lists = list(prefixes(parts, problem.axis))
            if count := max((n for n, each in enumerate(lists, 1) if each in joined), default=0):
                parts[:count] = [joined[lists[count - 1]]]
            start, leading, others = 0, (slice(None),) * problem.axis, len(writer.steps)
            for part in parts:
                own = slice(start, start := start + part.shape[problem.axis])
                writer.copy(part, y[(*leading, own)])
            if not target.can_run(*writer.steps[others:]):
                writer.steps[others:] = [step]
            if listing.is_value(y):
                joined[lists[-1]] = y
        writes.update(slot.source for slot in step.writes)
    return listing.with_steps(writer.steps)
