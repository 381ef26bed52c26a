"""How the threads of pointwise.cu share a job's positions, and how they reach each operand."""

import itertools
import operator
from collections.abc import Sequence
from typing import Self

import attrs

from dnnbackend.gpu.kernels.axes import Axis, axes_fields, item_count, merged_axes
from dnnbackend.gpu.kernels.source import VECTOR_BYTES, blocks_for
from dnnbackend.runtime.spec import MAX_RANK, TensorSpec
from dnnbackend.runtime.views import broadcast_strides

_USUAL_RANK = 3  # a plane, the channels and the batch; kernels for up to this many have no branches
_THREADS_AT_ONCE = 1 << 16  # a large GPU runs at least this many
_LARGE_SIZE = 1 << 20  # this many elements fill it even in whole vectors
_MOST_SCATTERED_LANES = 4  # enough loads in flight; each lane costs registers
_WIDEST_WARP = 64
_MOST_REPEATS = 4
_IRREGULAR = frozenset({"TWO_ROWS", "SCATTERED"})


@attrs.frozen
class Job:
    """One set of operands, outputs first. They broadcast to the shape of the first."""

    specs: Sequence[TensorSpec]
    axes: Sequence[Axis]

    @classmethod
    def of(cls, specs: Sequence[TensorSpec]) -> Self:
        shape = specs[0].shape
        return cls(specs, merged_axes(shape, [broadcast_strides(each, shape) for each in specs]))

    @property
    def size(self) -> int:
        return self.specs[0].size

    @property
    def is_small(self) -> bool:
        return self.size < _THREADS_AT_ONCE

    @property
    def is_large(self) -> bool:
        return self.size >= _LARGE_SIZE

    @property
    def room(self) -> int:
        """The number of axes to compile for."""
        return next(room for room in (1, _USUAL_RANK, MAX_RANK) if room >= len(self.axes))

    def accesses(self, lanes: int) -> tuple[str, ...]:
        return tuple(self._access(at, lanes) for at in range(len(self.specs)))

    def _access(self, at: int, lanes: int) -> str:
        """The cheapest `Access` to the operand `at`, for `lanes` positions side by side."""
        row, *sizes = (size for size, _ in self.axes)
        step, *strides = (steps[at] for _, steps in self.axes)
        stays_in_row = not sizes or row % lanes == 0
        if step == 0 and stays_in_row:
            return "ONE_ROW"
        if step == 0 and row >= lanes:
            return "TWO_ROWS"
        if step == 1 and self.specs[at].aligned:
            if strides == list(itertools.accumulate([row, *sizes], operator.mul))[:-1]:
                return "DENSE"
            if stays_in_row and all(stride % lanes == 0 for stride in strides):
                return "VECTOR"
        return "SCATTERED"


@attrs.frozen
class Walk:
    accesses: tuple[str, ...]
    lanes: int = 1
    lane_step: int = 1
    has_tail: bool = False
    repeats: int = 1

    @classmethod
    def of(cls, job: Job, activates: bool = False) -> Self:
        """The usual walk, which may serve other jobs too."""
        lanes, axes = VECTOR_BYTES // job.specs[0].dtype.itemsize, job.axes
        if activates and not job.is_large:  # one thread's arithmetic then counts, not the memory
            lanes = max(lanes // 2, 2)
        if lanes > 4 and "SCATTERED" in job.accesses(lanes) and "SCATTERED" not in job.accesses(4):
            lanes = 4
        accesses = job.accesses(lanes)
        if not _IRREGULAR.isdisjoint(accesses):
            scattered = ("SCATTERED",) * len(accesses)
            if job.is_small or len(axes) > _USUAL_RANK:
                return cls(scattered)
            if accesses[0] == "SCATTERED":  # then only neighbouring threads' stores can coalesce
                return cls(scattered, min(lanes, _MOST_SCATTERED_LANES), _WIDEST_WARP, True)
        # One axis always gets a tail, so that one compiled kernel serves every size.
        return cls(accesses, lanes, has_tail=len(axes) == 1 or axes[0][0] % lanes != 0)

    def repeating(self, job: Job) -> Self:
        """For a large job with the same vector in each row, such as a gain for each channel.

        A thread then takes several rows, so that it loads and works on that vector only once.
        """
        if self.has_tail or not job.is_large or not _IRREGULAR.isdisjoint(self.accesses):
            return self
        (_, steps), (rows, pitches), *_ = job.axes
        vectors = sum(1 for step, pitch in zip(steps, pitches, strict=True) if step and not pitch)
        if rows < _MOST_REPEATS**2 or not vectors:
            return self
        accesses = tuple("VECTOR" if each == "DENSE" else each for each in self.accesses)
        return attrs.evolve(self, accesses=accesses, repeats=min(2 * vectors, _MOST_REPEATS))

    def parts_of(self, job: Job, operand: int) -> int:
        """How many times a thread loads an operand."""
        return self.repeats if self.repeats > 1 and job.axes[1][1][operand] else 1

    def suits(self, job: Job) -> bool:
        """Whether its accesses are right for a job. If not, the tail has all the positions."""
        pairs = zip(self.accesses, job.accesses(self.lanes), strict=True)
        return all(
            mine in (cheapest, "SCATTERED") or (mine, cheapest) == ("VECTOR", "DENSE")
            for mine, cheapest in pairs
        )

    def geometry(self, job: Job, room: int) -> tuple[list[int], int]:
        """The fields of the C struct `Geometry`, and the number of blocks."""
        axes, rows = list(job.axes), 0
        if self.repeats > 1:
            rows, pitches = axes[1]
            axes[1] = -(-rows // self.repeats), pitches
        count = item_count(axes)
        tail = count % (self.lanes * self.lane_step) if self.suits(job) else count
        assert self.has_tail or not tail
        items = (count - tail) // self.lanes
        # A tail gets warps of its own, so that it does not wait behind other work.
        threads = items + (tail and tail + _WIDEST_WARP)
        return [*axes_fields(axes, room), items, rows], blocks_for(threads)
