"""Processes large tensors a block at a time, so that NumPy's temporaries stay in the cache."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

import numpy

from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.reference.fast.threads import in_threads
from dnnbackend.reference.formulas.registry import evaluator
from dnnbackend.runtime.dtypes import Array, accumulator, store
from dnnbackend.runtime.spec import TensorSpec

BLOCK_ELEMENTS = 1 << 18
FEWEST_FOR_THREADS = 1 << 21  # elements; about a millisecond of work
_BLOCKS_AT_ONCE = 64  # limits how many results are held in memory

Block = tuple[slice, ...]
_Result = TypeVar("_Result")


def _blocks(
    spec: TensorSpec, axes: Collection[int] | None = None, scale: int = 1
) -> Iterator[Block]:
    """Splits a tensor from its outermost axis in memory inwards, stopping at one not in `axes`.

    The target size of a block is `scale * BLOCK_ELEMENTS`.
    """
    cuts = [[slice(None)]] * spec.rank
    size, most = spec.size, scale * BLOCK_ELEMENTS
    for axis in sorted(range(spec.rank), key=lambda axis: -abs(spec.strides[axis])):
        if (count := spec.shape[axis]) == 1:
            continue
        if size <= most or (axes is not None and axis not in axes):
            break
        size //= count
        pieces = math.ceil(count / max(most // size, 1))
        length = math.ceil(count / pieces)
        cuts[axis] = [slice(at, at + length) for at in range(0, count, length)]
        size *= length
    return itertools.product(*cuts)


def map_blocks(
    work: Callable[[Block], _Result],
    spec: TensorSpec,
    axes: Collection[int] | None = None,
    scale: int = 1,
) -> Iterator[_Result]:
    """Yields `work(block)` in order. The thread count affects neither the blocks nor their sums."""
    remaining = _blocks(spec, axes, scale)
    while chunk := list(itertools.islice(remaining, _BLOCKS_AT_ONCE)):
        uses_threads = spec.size >= FEWEST_FOR_THREADS and len(chunk) > 1
        yield from in_threads(work, chunk) if uses_threads else map(work, chunk)


def each_block(
    work: Callable[[Block], None],
    spec: TensorSpec,
    axes: Collection[int] | None = None,
    scale: int = 1,
) -> None:
    for _ in map_blocks(work, spec, axes, scale):
        pass


def part(array: Array, block: Block) -> Array:
    """The slice of `array` that corresponds to `block`. Broadcast axes are kept whole."""
    axes = zip(array.shape, block[len(block) - array.ndim :], strict=True)
    cuts = [slice(None) if size == 1 else cut for size, cut in axes]
    return array[tuple(cuts)] if cuts else array


def formula_in_blocks(
    problem: Problem, lead: TensorSpec, axes: Collection[int] | None = None, scale: int = 1
) -> Launch:
    """Evaluates the formula in blocks of `lead`, whose `axes` (default: all) are independent."""
    evaluate = evaluator(problem, accumulator(problem.dtype), in_blocks=True)

    def launch(call: Call) -> None:
        arrays = {name: numpy.asarray(getattr(call, name)) for name in problem.operands}

        def compute(block: Block) -> None:
            parts = {name: part(array, block) for name, array in arrays.items()}
            for output, values in evaluate(vars(call) | parts).items():
                store(parts[output], values)

        each_block(compute, lead, axes, scale)

    return launch
