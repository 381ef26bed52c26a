"""Builds a large problem's data from a small one's, so that the oracle need solve only that.

Along an axis whose entries do not affect one another, such as the batch, a few distinct entries
repeat in random order. The results then repeat in the same order, and all can still be checked.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy

from dnnbackend.driver import Job
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import TensorSpec

# The oracle solves a problem of this size in about a second.
ELEMENT_BUDGET = 1 << 21
FLOP_BUDGET = 1 << 28
FEWEST = 3  # distinct entries along an axis


@attrs.frozen
class Axis:
    count: int
    positions: Mapping[str, int]  # by operand; an entry may be a block of an operand's axis
    summed: tuple[str, ...] = ()  # results that add up over the entries
    is_groups: bool = False

    def halved(self, kept: int) -> int:
        """A sum is a multiple of the small one only if all entries repeat equally often."""
        if not self.summed:
            return min(kept, max(kept // 2, FEWEST))
        divisors = (n for n in range(min(kept // 2, 4096), FEWEST - 1, -1) if self.count % n == 0)
        return next(divisors, kept)


def _channels(problem: Problem, *names: str) -> dict[str, int]:
    """Where these operands, and all parameters, have their channels."""
    parameters = problem.operands.keys() & problem.PARAMETERS
    return dict.fromkeys(names, 1) | dict.fromkeys(parameters, 0)


def _convolution_axes(problem: ConvolutionBase) -> Iterator[Axis]:
    inputs = {"x": 1, "dx": 1}
    outputs = {**_channels(problem, "y", "dy"), "w": 0, "dw": 0}
    if problem.conv.groups > 1:
        yield Axis(problem.conv.groups, inputs | outputs, is_groups=True)
        return
    if problem.kind != "backward_data":
        yield Axis(problem.y.shape[1], outputs)
    if problem.kind != "forward":
        yield Axis(problem.x.shape[1], {**inputs, "w": 1, "dw": 1})


def _axes(job: Job) -> Iterator[Axis]:
    problem = job.problem
    if isinstance(problem, RnnProblem):
        if not (job.lengths or problem.dropout):  # either sets each sample apart
            batched = {name: 1 for name, spec in problem.operands.items() if spec.rank == 3}
            yield Axis(problem.x.shape[1], batched, ("dparams",) * (problem.kind == "backward"))
        return
    if isinstance(problem, CtcProblem):
        return
    batch, channels = problem.inputs[0].shape[:2]
    if set(problem.output_names) <= set(problem.batched):
        yield Axis(batch, dict.fromkeys(problem.batched, 0))
    if isinstance(problem, ConvolutionBase):
        yield from _convolution_axes(problem)
    elif not (isinstance(problem, LrnProblem) and 1 in problem.lrn.axes):
        yield Axis(channels, _channels(problem, *problem.images))


def _shrunk(problem: Problem, kept: list[tuple[Axis, int]]) -> Problem:
    shapes = {name: list(spec.shape) for name, spec in problem.operands.items()}
    changes: dict[str, Any] = {}
    for axis, count in kept:
        for name in shapes.keys() & axis.positions.keys():
            shapes[name][axis.positions[name]] //= axis.count
            shapes[name][axis.positions[name]] *= count
        if axis.is_groups and isinstance(problem, ConvolutionBase):
            changes["conv"] = attrs.evolve(problem.conv, groups=count)
    specs = {name: TensorSpec(shapes[name], spec.dtype) for name, spec in problem.operands.items()}
    return problem.with_operands(specs, **changes)


def elements(problem: Problem) -> int:
    return sum(spec.size for spec in problem.operands.values())


class Folding:
    """`small` is the job's problem with fewer entries, or with all if that is quick to solve."""

    def __init__(self, job: Job) -> None:
        self._problem = job.problem
        self._kept = kept = [(axis, axis.count) for axis in _axes(job)]
        self.small = _shrunk(job.problem, kept)
        while elements(self.small) > ELEMENT_BUDGET or self.small.flops > FLOP_BUDGET:
            reducible = [at for at, (axis, n) in enumerate(kept) if axis.halved(n) < n]
            if not reducible:
                break
            axis, count = kept[at := max(reducible, key=lambda at: kept[at][1])]
            kept[at] = axis, axis.halved(count)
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
