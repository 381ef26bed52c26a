"""Builds a large problem's data from a small one's, so the oracle solves only the small one.

Along an axis whose entries do not affect one another, such as the batch, a few distinct entries
repeat in random order. The results then repeat in the same order, and all can still be checked.
"""

import math

import attrs
import numpy

from dnnbackend.driver import Job
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.norm import NormProblem
from dnnbackend.ops.problem import Axis, Problem
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import TensorSpec

# The oracle solves a problem of this size in about a second.
ELEMENT_BUDGET = 1 << 21
FLOP_BUDGET = 1 << 28
FEWEST = 3  # distinct entries along an axis


def _halved(axis: Axis, kept: int) -> int:
    """About half as many distinct entries, or the same number if it cannot shrink."""
    if not axis.summed:
        return min(kept, max(kept // 2, FEWEST))
    # A sum is a multiple of the small problem's only if all entries repeat equally often.
    divisors = (n for n in range(min(kept // 2, 4096), FEWEST - 1, -1) if axis.count % n == 0)
    return next(divisors, kept)


def _axes(job: Job) -> list[Axis]:
    """The axes to fold. A summed one loosens the check, so it is used only if there is no other."""
    if job.lengths:  # each sample has its own
        return []
    axes = list(job.problem.independent_axes())
    return [axis for axis in axes if not axis.summed] or axes


def _shrunk(problem: Problem, kept: list[tuple[Axis, int]]) -> Problem:
    shapes = {name: list(spec.shape) for name, spec in problem.operands.items()}
    for axis, count in kept:
        for name in shapes.keys() & axis.positions.keys():
            shapes[name][axis.positions[name]] //= axis.count
            shapes[name][axis.positions[name]] *= count
    specs = {name: TensorSpec(shapes[name], spec.dtype) for name, spec in problem.operands.items()}
    small = problem.with_operands(specs)
    if isinstance(small, ConvolutionBase):  # the folded axis may have been the groups
        groups = small.x.shape[1] // small.w.shape[1]
        return attrs.evolve(small, conv=attrs.evolve(small.conv, groups=groups))
    if isinstance(small, NormProblem):  # a backward pass has `y` as a field, but not as an operand
        return attrs.evolve(small, y=small.x)
    return small


def elements(problem: Problem) -> int:
    return sum(spec.size for spec in problem.operands.values())


class Folding:
    """`small` is the job's problem with fewer entries, or with all if that is quick to solve."""

    def __init__(self, job: Job) -> None:
        self._problem = job.problem
        self._kept = kept = [(axis, axis.count) for axis in _axes(job)]
        self.small = _shrunk(job.problem, kept)
        while elements(self.small) > ELEMENT_BUDGET or self.small.flops > FLOP_BUDGET:
            reducible = [at for at, (axis, n) in enumerate(kept) if _halved(axis, n) < n]
            if not reducible:
                break
            axis, count = kept[at := max(reducible, key=lambda at: kept[at][1])]
            kept[at] = axis, _halved(axis, count)
            self.small = _shrunk(job.problem, kept)

    def sources(self, name: str) -> dict[int, Array]:
        """For each axis of the operand that repeats, the small operand's index of each entry."""
        found = {}
        for seed, (axis, count) in enumerate(self._kept):
            if count < axis.count and name in axis.positions:
                block = self._problem.operands[name].shape[axis.positions[name]] // axis.count
                picks = numpy.random.default_rng(seed).permutation(axis.count) % count
                found[axis.positions[name]] = (picks[:, None] * block + numpy.arange(block)).ravel()
        return found

    def unfolded(self, name: str, small: Array) -> Array:
        for position, indices in sorted(self.sources(name).items(), reverse=True):
            small = small.take(indices, position)
        return small

    def multiple(self, name: str) -> int:
        """How many times the small problem's result the large one's is."""
        return math.prod(axis.count // n for axis, n in self._kept if name in axis.summed)
