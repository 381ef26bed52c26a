"""Borders, by the position in x that each position along a padded axis reads."""

from collections.abc import Iterator
from types import SimpleNamespace

import numpy

from dnnbackend.ops.composite import BorderProblem
from dnnbackend.ops.padding import PAD, PAD_BACKWARD, SLICE, PaddingProblem
from dnnbackend.ops.window import interior
from dnnbackend.reference.formulas import windows
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array


def _sources(problem: PaddingProblem) -> Iterator[tuple[int, Array]]:
    for axis, (before, after) in enumerate(problem.amounts, 2):
        size = problem.x.shape[axis]
        at = numpy.arange(-before, size + after)
        reflected = size - 1 - abs(size - 1 - abs(at))
        by_mode = {"reflect": reflected, "replicate": at.clip(0, size - 1), "circular": at % size}
        yield axis, by_mode[problem.mode]


@register_formula(PAD)
def pad(problem: BorderProblem, given: SimpleNamespace) -> dict[str, Array]:
    if not isinstance(problem, PaddingProblem):
        return {"y": windows.pad(given.x, problem.amounts, given.value)}
    y = given.x
    for axis, sources in _sources(problem):
        y = y.take(sources, axis)
    return {"y": y}


@register_formula(PAD_BACKWARD)
def pad_backward(problem: PaddingProblem, given: SimpleNamespace) -> dict[str, Array]:
    if problem.mode == "constant":
        return {"dx": given.dy[interior(problem.x.shape[2:], problem.amounts)]}
    dx = given.dy
    for axis, sources in _sources(problem):
        order = sources.argsort(kind="stable")
        starts = sources[order].searchsorted(range(problem.x.shape[axis]))
        dx = numpy.add.reduceat(dx.take(order, axis), starts, axis)
    return {"dx": dx}


@register_formula(SLICE)
def slice_(problem: BorderProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": given.x[interior(problem.y.shape[2:], problem.amounts)]}
