"""Resizing, as a sparse matrix along each spatial axis in turn."""

from collections.abc import Callable
from types import SimpleNamespace

import numpy

from dnnbackend.ops.resampling import ResamplingProblem, Taps
from dnnbackend.ops.resize import RESIZE, RESIZE_BACKWARD, ResizeMode, ResizeProblem
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array


def _multiply(taps: Taps, values: Array, count: int) -> Array:
    """Along the first axis. It adds in float64, since sums can be long."""
    targets, sources, weights = (each[taps.targets.argsort(kind="stable")] for each in taps)
    reached, firsts = numpy.unique(targets, return_index=True)
    result = numpy.zeros((count, *values.shape[1:]))
    result[reached] = numpy.add.reduceat((values[sources].T * weights).T, firsts)
    return result


def weighted_sums(
    problem: ResamplingProblem, taps_for: Callable[[int, int], Taps], values: Array
) -> Array:
    """Applies each axis's taps to `x`, or in a backward pass their transpose to `dy`."""
    for axis, (old, new) in enumerate(problem.sizes, 2):
        taps = taps_for(old, new)
        taps, count = (taps.transposed(), old) if problem.kind == "backward" else (taps, new)
        values = _multiply(taps, values.swapaxes(0, axis), count).swapaxes(0, axis)
    return values


@register_formula(RESIZE)
def forward(problem: ResizeProblem, given: SimpleNamespace) -> dict[str, Array]:
    if problem.mode == ResizeMode.LINEAR:
        return {"y": weighted_sums(problem, problem.taps, given.x)}
    y = given.x
    for axis, (old, new) in enumerate(problem.sizes, 2):
        y = y.take(problem.taps(old, new).sources, axis)
    return {"y": y}


@register_formula(RESIZE_BACKWARD)
def backward(problem: ResizeProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"dx": weighted_sums(problem, problem.taps, given.dy)}
