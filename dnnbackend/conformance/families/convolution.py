"""Checks of convolution in its three directions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from dnnbackend.conformance.bounds.sums import linear
from dnnbackend.conformance.case import FINITE, Case, Data, typical_image
from dnnbackend.conformance.registry import Adjoint, Checks, register_checks
from dnnbackend.conformance.scope import CHANNEL_COUNTS, SQUARE
from dnnbackend.ops import convolution as ops
from dnnbackend.ops.convolution import ConvolutionDescriptor, ConvolutionProblem, filter_reach
from dnnbackend.ops.features import Feature
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import Shape, TensorSpec

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


Shapes = tuple[Shape, Shape, ConvolutionDescriptor]

# The window, stride and groups of layers that libraries have special kernels for.
_LAYERS = ((1, 2, 1), (3, 2, 1), (3, 1, 4), (5, 1, 1), (7, 2, 1), (11, 4, 1))
# Tensor cores take a group's channels and filters in eights.
_GROUP_WIDTHS = (1, 2, 4), (1, 2, 4), (1, 2, 4), (8, 8, 16)


def draw_shapes(d: CaseBuilder, grouped: bool = True) -> Shapes:
    """The shapes of x and w, and a descriptor that suits them."""
    rank, groups = d.rank(), d.pick(2, 3, 8) if grouped and d.has(Feature.GROUPS, 3) else 1

    def each_axis(*choices: int, on: bool = True) -> Shape:
        if SQUARE in d.scope.favoured:
            return (d.pick(*choices) if on else choices[0],) * rank
        return tuple(d.pick(*choices) if on else choices[0] for _ in range(rank))

    wide = SQUARE in d.scope.favoured and rank < 3
    window = each_axis(1, 3, 5, 3, 7) if wide else each_axis(1, 3, 2, 3, 3 if rank == 3 else 4)
    stride = each_axis(1, 2, 2, 3, on=d.has(Feature.STRIDE))
    dilation = each_axis(1, 2, 2, 3, on=d.has(Feature.DILATION, 4))
    before = after = each_axis(0, 1, 1, 2, on=(padded := d.has(Feature.PADDING)))
    same = padded and d.has(Feature.ASYMMETRIC, 6)
    if padded and d.has(Feature.ASYMMETRIC, 3):
        after = each_axis(0, 1, 2, 3)
    padding: Any = "same" if same else tuple(zip(before, after, strict=True))
    conv = ConvolutionDescriptor(padding, stride, dilation, groups, d.has(Feature.FLIP, 6))

    per_group = CHANNEL_COUNTS if groups == 1 else d.pick(*_GROUP_WIDTHS)
    # The batch, channels and filters, then how many positions the window has along each axis.
    free = [d.batch(), d.pick(*per_group), d.pick(*per_group), *each_axis(1, 4, 5, 2, 7, 3, 6)]
    if groups == 1 and rank < 3:
        free = d.thin(free)
        window = (1,) * (rank - 1) + (min(window[-1], 2),) if max(free) > 1000 else window
    batch, channels, filters, *beyond = free
    axes = zip(filter_reach(window, dilation), before, after, beyond, strict=True)
    sizes = [max(reach - low - high, 1) + extra - 1 for reach, low, high, extra in axes]
    return (batch, channels * groups, *sizes), (filters * groups, channels, *window), conv


def _draw_forward(d: CaseBuilder) -> Case:
    x, w, conv = draw_shapes(d)
    return d.case(ops.convolve(d.tensor(x), d.tensor(w), conv))


# The gradients get only finite data. A kernel may multiply the gaps of a stride by zero, so how far
# a NaN spreads is not defined.


def _draw_backward_data(d: CaseBuilder) -> Case:
    x, w, conv = draw_shapes(d)
    dy = d.tensor(conv.output_shape(x, w))
    return d.case(ops.convolve_backward_data(dy, d.tensor(w), conv, x), FINITE)


def _draw_backward_filter(d: CaseBuilder) -> Case:
    x, w, conv = draw_shapes(d)
    dy, accumulate = d.tensor(conv.output_shape(x, w)), d.has(Feature.ACCUMULATE, 3)
    return d.case(ops.convolve_backward_filter(d.tensor(x), dy, conv, w, accumulate), FINITE)


def _fixed(kind: str, dtype: DType) -> Iterator[Case]:
    def case(x_shape: Shape, w_shape: Shape, data: Data = Data.NORMAL, **settings: Any) -> Case:
        x, w = TensorSpec(x_shape, dtype), TensorSpec(w_shape, dtype)
        conv = ConvolutionDescriptor(**settings)
        dy = x.like(conv.output_shape(x_shape, w_shape))
        if kind == "backward_data":
            return Case(ops.convolve_backward_data(dy, w, conv, x_shape), data=data)
        if kind == "backward_filter":
            problem = ops.convolve_backward_filter(x, dy, conv, w_shape, accumulate=False)
            return Case(problem, data=data)
        return Case(ops.convolve(x, w, conv), data=data)

    yield case(typical_image(dtype).shape, (8, 8, 3, 3), padding=1)
    x, w = (2, 4, 7, 6), (6, 2, 3, 2)
    yield case(x, w, Data.INTEGERS, padding=1, stride=(2, 1), dilation=2, groups=2)
    yield case(x, w, Data.INTEGERS, padding=((2, 0), (0, 1)), groups=2, flip_filter=True)
    for window, stride, groups in _LAYERS:
        w = 4, 4 // groups, window, window
        yield case((1, 4, 12, 12), w, padding=window // 2, stride=stride, groups=groups)
    yield case((2, 24, 6, 5), (24, 8, 3, 3), padding=1, groups=3)
    # A short sum reveals TF32, and a long one reveals a narrow accumulator.
    yield case((2, 8, 4, 4), (8, 8, 1, 1))
    yield case((4, 64, 6, 6), (64, 64, 3, 3), padding=1)


def filter_terms(problem: Problem) -> int:
    """The terms of one output of a forward convolution."""
    return math.prod(problem.operands["w"].shape[1:])


def _forward(problem: ConvolutionProblem) -> Problem:
    return attrs.evolve(problem, kind="forward", y=problem.y.like())


# No infinities: whether a sum with them is NaN depends on the order of its terms.
convolution_checks = partial(Checks, terms=filter_terms, infinities=False, has_windows=True)

register_checks(ops.CONVOLVE, convolution_checks(_draw_forward, linear, partial(_fixed, "forward")))
register_checks(
    ops.CONVOLVE_BACKWARD_DATA,
    convolution_checks(
        _draw_backward_data,
        linear,
        partial(_fixed, "backward_data"),
        terms=lambda problem: problem.w.size // problem.x.shape[1],
        adjoint=Adjoint("dx", "x", _forward),
    ),
)
register_checks(
    ops.CONVOLVE_BACKWARD_FILTER,
    convolution_checks(
        _draw_backward_filter,
        linear,
        partial(_fixed, "backward_filter"),
        terms=lambda problem: problem.y.size // problem.y.shape[1] + 1,
        adjoint=Adjoint("dw", "w", _forward),
    ),
)
