"""Leaves out the rows of a result that nothing reads, such as all tokens but a classifier's."""

import collections
import math

import attrs

from dnnbackend.ops.layer_norm import LayerNormProblem
from dnnbackend.ops.linear import LinearProblem
from dnnbackend.ops.problem import PointwiseProblem
from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.passes.copies import suits
from dnnbackend.programs.target import Target
from dnnbackend.programs.views import moved
from dnnbackend.runtime.spec import TensorSpec

_BY_ROWS = LayerNormProblem, LinearProblem, PointwiseProblem  # no setting counts their rows


def skip_unread_rows(listing: Listing, target: Target) -> Listing:
    steps, reads = [], collections.defaultdict[str, list[Slot]](list)
    for step in reversed(listing.steps):
        y, *others = step.writes
        can_narrow = isinstance(step.problem, _BY_ROWS) and not others and listing.is_value(y)
        if can_narrow and y.source not in listing.fixed and y not in reads[y.source]:
            new = _narrowed(step, y, reads[y.source], target)
            step = new if new is not step and target.is_no_slower(new, step) else step
        steps.append(step)
        for slot in step.reads:
            reads[slot.source].append(slot)
    return listing.with_steps(reversed(steps))


def _narrowed(step: Step, y: Slot, reads: list[Slot], target: Target) -> Step:
    """Strides cost something, so it gives up no less than half of an axis."""
    for axis in step.problem.independent_axes():
        rows = _rows_read(y, axis.positions[step.problem.output_names[0]], reads)
        if rows and len(rows) <= axis.count // 2:
            kept = slice(rows.start, rows.stop, rows.step)
            views = {
                name: step.slots[name][(*[slice(None)] * position, kept)]
                for name, position in axis.positions.items()
            }
            if all(suits(step, view, step.slots[name], target) for name, view in views.items()):
                step = step.with_slots(views)
    return step


def _rows_read(whole: Slot, axis: int, reads: list[Slot]) -> range | None:
    """Positions along an axis of a dense buffer that cover the reads, if that is known."""
    # With these strides, the place of an element is its position along the axis.
    strides = [int(each == axis) for each in range(whole.ndim)]
    positions = attrs.evolve(whole, spec=TensorSpec(whole.shape, whole.dtype, strides))
    ends, gaps, itemsize = list[int](), list[int](), whole.dtype.itemsize
    for read in reads:
        if (view := moved(read, whole, positions)) is None or not view.size:
            return None
        low, high = ((view.offset + each) // itemsize for each in view.spec.extent)
        ends += low, high - 1
        gaps += (stride for stride, size in zip(view.strides, view.shape, strict=True) if size > 1)
    first = min(ends, default=0)
    gap = math.gcd(*gaps, *(each - first for each in ends))
    return range(first, max(ends, default=-1) + 1, gap or 1)
