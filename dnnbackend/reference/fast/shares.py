"""Splits a convolution's batch among threads, so that the copies use all cores, as BLAS does."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import attrs
import numpy

from dnnbackend.config import Config, denying_pattern
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.fast import blas, threads
from dnnbackend.runtime.dtypes import Array, accumulator, store
from dnnbackend.runtime.regions import Regions

# The smallest share that is worth a thread. The flop count is low so that all of a network's layers
# use the same threads: after each use, BLAS's own spin for a while and take the cores from ours.
FEWEST_FLOPS = 1 << 25
FEWEST_SAMPLES = 4


class Algorithm(NamedTuple):
    """One method of computing a convolution, from which a runner is made."""

    name: str
    compute: Callable[[Array, Array, Array, Array], None]  # takes scratch, x, w and y
    scratch_bytes: int
    traits: tuple[Trait, ...] = ()
    deterministic: bool = True


def in_shares(
    problem: ConvolutionProblem, best: Callable[[ConvolutionProblem], Algorithm], config: Config
) -> Algorithm | None:
    """Runs `best(share)` in each thread. None if that is denied, or BLAS's threads are faster."""
    count, batch = blas.thread_count(), problem.x.shape[0]
    is_worthwhile = problem.flops >= count * FEWEST_FLOPS and batch >= count * FEWEST_SAMPLES
    if not (is_worthwhile and 1 < count <= threads.thread_count()):
        return None
    dtype = accumulator(problem.dtype)
    # Each share computes a partial filter gradient in scratch, and those are added at the end.
    sums_shares = problem.kind == "backward_filter"
    regions, shares = Regions(), []
    for start, end in itertools.pairwise(batch * index // count for index in range(count + 1)):
        x, y = (each.like((end - start, *each.shape[1:])) for each in (problem.x, problem.y))
        algorithm = best(attrs.evolve(problem, x=x, y=y, accumulate=False))
        if denying_pattern(config, algorithm.name):
            return None
        term = regions.add(problem.w.size * dtype.itemsize if sums_shares else 0)
        shares.append(
            (slice(start, end), algorithm, regions.add(algorithm.scratch_bytes).offset, term.offset)
        )

    def compute(scratch: Array, x: Array, w: Array, y: Array) -> None:
        def convolve(index: int) -> Array:
            samples, algorithm, offset, term_offset = shares[index]
            filters = w
            if sums_shares:
                filters = _like(w, numpy.ndarray(w.size, dtype, scratch, term_offset))
            algorithm.compute(scratch[offset:], x[:, samples], filters, y[:, samples])
            return filters

        with blas.single_threaded() as allowed:
            total, *terms = threads.in_threads(convolve, range(count), allowed)
        if sums_shares:
            if problem.accumulate:
                terms.append(w)
            for term in terms:
                numpy.add(total, term, out=total, dtype=dtype)
            store(w, total)

    # The rounding depends on whether `single_threaded` could limit BLAS for this call.
    return Algorithm("gemm_in_threads", compute, regions.nbytes, deterministic=False)


def _like(model: Array, flat: Array) -> Array:
    """A view of `flat` with the shape and memory order of `model`."""
    order = numpy.argsort([-abs(stride) for stride in model.strides], kind="stable")
    return flat.reshape([model.shape[axis] for axis in order]).transpose(numpy.argsort(order))
