"""Passes over large tensors a block at a time, so that NumPy's temporaries stay in the cache."""

import itertools
import math
from collections.abc import Collection, Iterator

import numpy

from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import Array, accumulator, store
from dnnbackend.runtime.spec import TensorSpec

BLOCK_ELEMENTS = 1 << 16

Block = tuple[slice, ...]


def blocks(
    spec: TensorSpec, axes: Collection[int] | None = None, scale: int = 1
) -> Iterator[Block]:
    """Cuts the axes that are outermost in memory, as far as those are among `axes`.

    A block has up to `scale` times the usual number of elements.
    """
    cuts, size, most = [[slice(None)]] * spec.rank, spec.size, scale * BLOCK_ELEMENTS
    for axis in sorted(range(spec.rank), key=lambda axis: -abs(spec.strides[axis])):
        if (count := spec.shape[axis]) == 1:
            continue
        if size <= most or (axes is not None and axis not in axes):
            break
        size //= count
        length = math.ceil(count / math.ceil(count / max(most // size, 1)))
        cuts[axis] = [slice(at, at + length) for at in range(0, count, length)]
        size *= length
    return itertools.product(*cuts)


def part(array: Array, block: Block) -> Array:
    """What a block meets of an array that broadcasts over the tensor."""
    axes = zip(array.shape, block[len(block) - array.ndim :], strict=True)
    cuts = [slice(None) if size == 1 else cut for size, cut in axes]
    return array[tuple(cuts)] if cuts else array


def formula_in_blocks(
    problem: Problem, lead: TensorSpec, axes: Collection[int] | None = None, scale: int = 1
) -> Launch:
    """For an operation that treats the slices along those axes of `lead` apart; None is all."""
    dtype = accumulator(problem.dtype)

    def launch(call: Call) -> None:
        arrays = {name: numpy.asarray(getattr(call, name)) for name in problem.operands}
        for block in blocks(lead, axes, scale):
            parts = {name: part(array, block) for name, array in arrays.items()}
            for output, values in evaluate(problem, vars(call) | parts, dtype).items():
                store(parts[output], values)

    return launch
