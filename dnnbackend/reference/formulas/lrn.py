"""Local response normalisation."""

from types import SimpleNamespace

import numpy
from numpy.lib.stride_tricks import sliding_window_view

from dnnbackend.ops.lrn import LRN, LRN_BACKWARD, LrnDescriptor, LrnProblem
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array


def window_sums(values: Array, axes: tuple[int, ...], reach: tuple[int, int]) -> Array:
    """Each element's sum with those up to `reach` behind and ahead of it, along each axis."""
    for axis in axes:
        behind, ahead = (min(far, values.shape[axis] - 1) for far in reach)
        pads = [(behind, ahead) if each == axis else (0, 0) for each in range(values.ndim)]
        values = sliding_window_view(numpy.pad(values, pads), behind + 1 + ahead, axis).sum(-1)
    return values


def base(lrn: LrnDescriptor, x: Array) -> Array:
    return numpy.asarray(lrn.bias + lrn.weight * window_sums(x * x, lrn.axes, lrn.reach))


@register_formula(LRN)
def forward(problem: LrnProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": given.x * base(problem.lrn, given.x) ** -problem.lrn.beta}


def backward_terms(lrn: LrnDescriptor, x: Array, dy: Array) -> tuple[Array, Array]:
    """The two terms of dx: through the numerator, and through the windows' sums of squares."""
    bases = base(lrn, x)
    direct = dy * bases**-lrn.beta
    through_bases = window_sums(direct * x / bases, lrn.axes, lrn.reach[::-1])
    return direct, -2 * lrn.beta * lrn.weight * x * through_bases


@register_formula(LRN_BACKWARD)
def backward(problem: LrnProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"dx": numpy.add(*backward_terms(problem.lrn, given.x, given.dy))}
