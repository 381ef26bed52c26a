"""Convolves a share of the batch in each thread, so that copies use all cores, as BLAS does."""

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

# In a share. The first is low so that a network's layers all go one way: after each use,
# BLAS's own threads spin for a while, and take the cores from ours.
FEWEST_FLOPS = 1 << 25
FEWEST_SAMPLES = 4


class Way(NamedTuple):
    name: str
    compute: Callable[[Array, Array, Array, Array], None]  # of scratch, x, w and y
    scratch_bytes: int
    traits: tuple[Trait, ...] = ()
    deterministic: bool = True


def in_shares(
    problem: ConvolutionProblem, best: Callable[[ConvolutionProblem], Way], config: Config
) -> Way | None:
    """Each share by its `best` way. None if that is denied, or BLAS's own threads do better."""
    count, batch = blas.thread_count(), problem.x.shape[0]
    is_worthwhile = problem.flops >= count * FEWEST_FLOPS and batch >= count * FEWEST_SAMPLES
    if not (is_worthwhile and 1 < count <= threads.thread_count()):
        return None
    sums, dtype = problem.kind == "backward_filter", accumulator(problem.dtype)
    regions, shares = Regions(), []
    for start, end in itertools.pairwise(batch * index // count for index in range(count + 1)):
        x, y = (each.like((end - start, *each.shape[1:])) for each in (problem.x, problem.y))
        way = best(attrs.evolve(problem, x=x, y=y, accumulate=False))
        if denying_pattern(config, way.name):
            return None
        term = regions.add(sums * problem.w.size * dtype.itemsize)
        shares.append((slice(start, end), way, regions.add(way.scratch_bytes).offset, term.offset))

    def compute(scratch: Array, x: Array, w: Array, y: Array) -> None:
        def convolve(index: int) -> Array:
            samples, way, offset, term_offset = shares[index]
            filters = _like(w, numpy.ndarray(w.size, dtype, scratch, term_offset)) if sums else w
            way.compute(scratch[offset:], x[:, samples], filters, y[:, samples])
            return filters

        with blas.single_threaded() as allowed:
            total, *terms = threads.in_threads(convolve, range(count), allowed)
        if sums:
            for term in terms + [w] * problem.accumulate:
                numpy.add(total, term, out=total, dtype=dtype)
            store(w, total)

    # Its last bits depend on whether BLAS lends its threads to this call.
    return Way("gemm_in_threads", compute, regions.nbytes, deterministic=False)


def _like(model: Array, flat: Array) -> Array:
    """The flat array in the model's shape, with its axes in the same order in memory."""
    order = numpy.argsort([-abs(stride) for stride in model.strides], kind="stable")
    return flat.reshape([model.shape[axis] for axis in order]).transpose(numpy.argsort(order))
