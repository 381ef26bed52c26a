"""Passes over large tensors a block at a time, so that NumPy's temporaries stay in the cache."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

import numpy

from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.reference.fast.threads import in_threads
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import Array, accumulator, store
from dnnbackend.runtime.spec import TensorSpec

BLOCK_ELEMENTS = 1 << 18
FEWEST_FOR_THREADS = 1 << 21  # elements: a millisecond or so
_WAVE = 64  # blocks whose results are held at once

Block = tuple[slice, ...]
_Result = TypeVar("_Result")


def _blocks(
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


def map_blocks(
    work: Callable[[Block], _Result],
    spec: TensorSpec,
    axes: Collection[int] | None = None,
    scale: int = 1,
) -> Iterator[_Result]:
    """The results in order. Blocks do not depend on the number of threads, and so nor do sums."""
    waiting = _blocks(spec, axes, scale)
    while wave := list(itertools.islice(waiting, _WAVE)):
        is_long = spec.size >= FEWEST_FOR_THREADS and len(wave) > 1
        yield from in_threads(work, wave) if is_long else map(work, wave)


def each_block(
    work: Callable[[Block], None],
    spec: TensorSpec,
    axes: Collection[int] | None = None,
    scale: int = 1,
) -> None:
    for _ in map_blocks(work, spec, axes, scale):
        pass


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

        def compute(block: Block) -> None:
            parts = {name: part(array, block) for name, array in arrays.items()}
            for output, values in evaluate(problem, vars(call) | parts, dtype).items():
                store(parts[output], values)

        each_block(compute, lead, axes, scale)

    return launch
