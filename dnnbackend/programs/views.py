"""The arithmetic of views, for passes that restate a step or move a buffer."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.spec import MAX_ELEMENTS, TensorSpec, packed_strides
from dnnbackend.runtime.tensor import may_overlap
from dnnbackend.runtime.views import reshaped_strides


def memory_order(spec: TensorSpec) -> list[int]:
    """Its axes, outermost first."""
    return sorted(range(spec.rank), key=lambda axis: -abs(spec.strides[axis]))


def dense_like(spec: TensorSpec, dtype: object = None) -> TensorSpec:
    """An aligned spec without gaps, with its axes in the same order in memory."""
    return dense_in_order(spec, memory_order(spec), dtype)


def dense_in_order(spec: TensorSpec, order: Sequence[int], dtype: object = None) -> TensorSpec:
    strides = dict(zip(order, packed_strides([spec.shape[axis] for axis in order]), strict=True))
    return TensorSpec(spec.shape, dtype or spec.dtype, [strides[axis] for axis in sorted(order)])


def is_dense(spec: TensorSpec) -> bool:
    return spec.strides == dense_like(spec).strides


def reframed(slot: Slot, old: TensorSpec, new: TensorSpec) -> Slot | None:
    """An operand of a pointwise step, for the same step over another view of its input.

    `old` and `new` are dense views of the same memory, and `slot` broadcasts to the shape of `old`.
    The result has the shape of `new`. It is None if no strides express it.
    """
    walked, order = slot.broadcast_to(old.shape).permute(memory_order(old)), memory_order(new)
    shape = tuple(new.shape[axis] for axis in order)
    if reshaped_strides(walked.spec, shape) is None:
        return None
    return walked.reshape(shape).permute([order.index(axis) for axis in range(new.rank)])


def along_axis(slot: Slot, axis: int) -> Slot | None:
    """The vector that a slot repeats, if it varies along no other axis."""
    others = (each for each in range(slot.ndim) if each != axis)
    if any(slot.strides[each] and slot.shape[each] > 1 for each in others):
        return None
    return slot[tuple(slice(None) if each == axis else 0 for each in range(slot.ndim))]


class _Run(NamedTuple):
    """Axes of a buffer that are contiguous both where it was and where it goes."""

    size: int
    old_stride: int
    new_stride: int


def _runs(old: TensorSpec, new: TensorSpec) -> list[_Run]:
    """Outermost first."""
    runs: list[_Run] = []
    for axis in memory_order(old):
        run = _Run(old.shape[axis], old.strides[axis], new.strides[axis])
        if run.size > 1:
            if runs and runs[-1].new_stride == run.size * run.new_stride:
                run = run._replace(size=runs.pop().size * run.size)
            runs.append(run)
    return runs


def split_shape(view: Slot, whole: Slot, place: Slot) -> list[int]:
    """The view's shape, with each axis split where `moved` would find it to span two runs."""
    shape, bounds = [], [run.old_stride for run in _runs(whole.spec, place.spec)]
    for size, stride in zip(view.shape, map(abs, view.strides), strict=True):
        for bound in bounds:
            if stride < bound < size * stride and bound % stride == 0 == size % (bound // stride):
                shape.append(size // (bound // stride))
                size = bound // stride
        shape.append(size)
    return [size for size in shape if size != 1]


def merged_axes(old: TensorSpec, new: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    """Two layouts of a dense buffer, with as few axes as tell them apart."""
    sizes, old_strides, new_strides = zip(*_runs(old, new) or [_Run(1, 1, 1)], strict=True)
    return TensorSpec(sizes, old.dtype, old_strides), TensorSpec(sizes, old.dtype, new_strides)


def overlap(a: Slot, b: Slot) -> bool:
    """Whether they may share a byte. Interleaved slices of one buffer do not."""
    return a.source == b.source and _overlap_at(b.offset - a.offset, a.spec, b.spec)


@functools.lru_cache(1 << 14)  # a buffer's many slices are compared in pairs, at few distances
def _overlap_at(distance: int, a: TensorSpec, b: TensorSpec) -> bool:
    address = MAX_ELEMENTS >> 8  # an array needs one, but any will do
    return may_overlap(address, a, address + distance, b)


def moved(view: Slot, whole: Slot, place: Slot) -> Slot | None:
    """A view of a dense buffer, once the elements of `whole`, which is all of it, are at `place`.

    `place` has the shape of `whole`, and any strides and type. The result is None if no strides
    express it.
    """
    if view.dtype != whole.dtype:
        return None
    runs, itemsize = _runs(whole.spec, place.spec), view.dtype.itemsize

    def coordinates(distance: int) -> list[int]:
        sign = -1 if distance < 0 else 1
        return [sign * (abs(distance) // run.old_stride % run.size) for run in runs]

    def distance(coordinates: list[int]) -> int:
        return sum(each * run.new_stride for each, run in zip(coordinates, runs, strict=True))

    start = coordinates(view.offset // itemsize)
    steps = [coordinates(stride) for stride in view.strides]
    for at, run in enumerate(runs):  # the view must not wrap around from one run into the next
        reaches = [(size - 1) * step[at] for size, step in zip(view.shape, steps, strict=True)]
        first = start[at] + sum(min(reach, 0) for reach in reaches)
        last = start[at] + sum(max(reach, 0) for reach in reaches)
        if view.size and not 0 <= first <= last < run.size:
            return None
    offset = distance(start) * place.dtype.itemsize
    return place._view(view.shape, tuple(map(distance, steps)), offset)
