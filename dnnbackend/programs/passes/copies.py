"""Drops a copy where its producer can write the destination, or its readers can read the source."""

import collections
from collections.abc import Callable, Iterable

from dnnbackend.ops.problem import PointwiseProblem
from dnnbackend.ops.tensor import TRANSFORM
from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.target import Target
from dnnbackend.programs.views import memory_order, moved, overlap, split_shape
from dnnbackend.runtime.spec import MAX_RANK, Layout

_FEW_CHANNELS = 4  # too few for a vector


def drop_plain_copies(listing: Listing, target: Target) -> Listing:
    """Only those that change no strides, so that no fusion is lost."""
    return _Editor(listing, target).without_copies(may_restate=False)


def drop_copies(listing: Listing, target: Target) -> Listing:
    return _Editor(listing, target).without_copies(may_restate=True)


def _is_copy(step: Step) -> bool:
    problem = step.problem
    is_verbatim = problem.op is TRANSFORM and not problem.scaled and not step.algorithm
    return is_verbatim and problem.dtype == step.slots["y"].dtype


def _keeps_rows(new: Slot, old: Slot) -> bool:
    """Whether the neighbours in memory stay the same."""
    axes = [axis for axis in memory_order(old.spec) if old.shape[axis] > 1 and old.strides[axis]]
    return not axes or old.strides[axes[-1]] != 1 or new.strides[axes[-1]] == 1


def _gathers(step: Step, slot: Slot, target: Target) -> bool:
    """Whether a kernel reads it element by element anyway. A lowering's copy may not."""
    has_few = slot.layout == Layout.CHANNELS_LAST and slot.shape[1] <= _FEW_CHANNELS
    return has_few and target.is_direct(step)


def _has_aligned_rows(slot: Slot) -> bool:
    steps = (step for step, size in zip(slot.strides, slot.shape, strict=True) if size > 1)
    pitches = (step * slot.dtype.itemsize for step in steps if step != 1)
    return slot.spec.aligned and not any(pitch % slot.alignment for pitch in pitches)


def suits(step: Step, new: Slot, old: Slot, target: Target) -> bool:
    """Whether other strides leave the step's kernel as fast, which no forecast can tell."""
    if step.problem.op is TRANSFORM:
        return True
    # A pointwise kernel loses less to unaligned rows than the copy of them would cost.
    is_aligned = isinstance(step.problem, PointwiseProblem) or _has_aligned_rows(new)
    has_rows = _keeps_rows(new, old) or _gathers(step, old, target)
    return has_rows and (is_aligned or not _has_aligned_rows(old))


def _restated(step: Step, whole: Slot, place: Slot, target: Target) -> Step | None:
    views = {}
    for name, slot in step.slots.items():
        if slot.source == whole.source:
            if (view := moved(slot, whole, place)) is None or not suits(step, view, slot, target):
                return None
            views[name] = view
    return step.with_slots(views)


def _split_copy(step: Step, whole: Slot, place: Slot, target: Target) -> Step | None:
    """A copy may have any shape, so two with a reshape between them can still become one."""
    if step.problem.op is not TRANSFORM:
        return None
    view = next(slot for slot in step.slots.values() if slot.source == whole.source)
    if len(shape := split_shape(view, whole, place)) > MAX_RANK:
        return None
    split = step.with_slots({name: slot.reshape(shape) for name, slot in step.slots.items()})
    return _restated(split, whole, place, target)


class _Editor:
    """The steps by position, and for each buffer the positions of those that name it."""

    def __init__(self, listing: Listing, target: Target) -> None:
        self._listing, self._target = listing, target
        self._steps = dict(enumerate(listing.steps))
        self._users = collections.defaultdict[str, set[int]](set)
        for at, step in self._steps.items():
            for slot in step.slots.values():
                self._users[slot.source].add(at)

    def without_copies(self, may_restate: bool) -> Listing:
        """It goes backwards, so that a buffer has its last place before anything moves into it."""
        listing = self._listing
        for at in reversed(range(len(listing.steps))):
            if not _is_copy(step := self._steps[at]):
                continue
            x, y = step.slots["x"], step.slots["y"]
            is_free = self._target.is_frozen and y.source in listing.fixed
            if x.spec != y.spec and (is_free or not may_restate) and y.size:
                continue
            if x == y or not y.size or self._write_there(at, x, y) or self._read_there(at, x, y):
                del self._steps[at]
                self._users[x.source].discard(at)
                self._users[y.source].discard(at)
        return listing.with_steps(self._steps.values())

    def _write_there(self, at: int, x: Slot, y: Slot) -> bool:
        """Moves the source to the destination."""
        fixed = self._listing.fixed
        if not self._can_move(x, y) or (x.source in fixed and y.source not in fixed):
            return False
        first, last = min(self._users[x.source]), max(self._users[x.source])
        later = range(at + 1, last + 1)
        return (
            not self._meets(x, later, lambda step: step.writes)
            and not self._meets(y, later, lambda step: step.writes)
            and not self._meets(y, range(first, at), lambda step: step.slots.values())
            and self._move(x, y, at)
        )

    def _read_there(self, at: int, x: Slot, y: Slot) -> bool:
        """Moves the destination to the source."""
        if not self._can_move(y, x) or min(self._users[y.source]) < at:
            return False
        later = range(at + 1, max(self._users[y.source]) + 1)
        is_written = any(self._meets(slot, later, lambda step: step.writes) for slot in (x, y))
        return not is_written and self._move(y, x, at)

    def _can_move(self, whole: Slot, place: Slot) -> bool:
        is_temporary = whole.source in self._listing.temporaries
        return is_temporary and self._listing.is_whole(whole) and whole.source != place.source

    def _meets(self, slot: Slot, span: range, slots_of: Callable[[Step], Iterable[Slot]]) -> bool:
        users = self._users[slot.source]
        positions = users.intersection(span) if len(span) < len(users) else users
        steps = (self._steps[at] for at in positions if at in span)
        return any(overlap(slot, other) for step in steps for other in slots_of(step))

    def _move(self, whole: Slot, place: Slot, copy_at: int) -> bool:
        """Restates all other users of a temporary, unless that would slow one of them."""
        changes = {}
        for at in sorted(self._users[whole.source] - {copy_at}):
            move = self._steps[at], whole, place, self._target
            if not (new := _restated(*move) or _split_copy(*move)):
                return False
            changes[at] = new
        for at, new in changes.items():
            old = self._steps[at]
            if new.problem != old.problem and not self._target.is_no_slower(new, old):
                return False
        self._steps |= changes
        self._users[place.source].update(changes)
        del self._users[whole.source]
        return True
