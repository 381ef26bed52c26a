"""Checks of transposed convolution."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
import numpy

from dnnbackend.conformance.bounds import sums
from dnnbackend.conformance.bounds.model import UNDECIDED, Context, Errors, rounding, sum_error
from dnnbackend.conformance.case import FINITE, Case, Data, terms, typical_image
from dnnbackend.conformance.families.convolution import draw_shapes
from dnnbackend.conformance.families.layer import forward_bound, total_gradient
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import transposed_convolution as ops
from dnnbackend.ops.convolution import ConvolutionDescriptor, ConvolutionProblem, filter_reach
from dnnbackend.ops.features import Feature
from dnnbackend.ops.transposed_convolution import TransposedConvolutionProblem
from dnnbackend.ops.window import pairs, per_axis
from dnnbackend.reference.formulas.batch_norm import over_batch
from dnnbackend.reference.formulas.transposed_convolution import extended
from dnnbackend.runtime.dtypes import Array, DType
from dnnbackend.runtime.spec import Shape, TensorSpec

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder

# Cases


def _as_training(problem: TransposedConvolutionProblem) -> TransposedConvolutionProblem:
    y, unused = problem.y.like(), dict.fromkeys(("dx", "dw", "dbias"))
    outputs = {"y": y, "total": y if problem.activation else None}
    return problem.with_operands(outputs | unused, kind="training")


def _draw_output_padding(d: CaseBuilder, x: Shape, w: Shape, conv: ConvolutionDescriptor) -> Shape:
    """Any that is allowed, and that leaves an output."""
    axes = len(x) - 2
    if conv.padding == "same":
        return (0,) * axes
    stride = per_axis("stride", conv.stride, axes)
    dilation = per_axis("dilation", conv.dilation, axes)
    reach, pads = filter_reach(w[2:], dilation), pairs("padding", conv.padding, axes)
    least = [
        max(sum(pad) + 1 - (size - 1) * step - far, 0)
        for size, step, far, pad in zip(x[2:], stride, reach, pads, strict=True)
    ]
    return tuple(
        d.pick(*range(low, max(steps))) for low, *steps in zip(least, stride, dilation, strict=True)
    )


def _draw(kind: str, d: CaseBuilder) -> Case:
    y_shape, w_shape, conv = draw_shapes(d)
    x, w = d.tensor(conv.output_shape(y_shape, w_shape)), d.tensor(w_shape)
    bias = d.parameter(y_shape[1:2]) if d.has(Feature.BIAS) else None
    settings = conv, _draw_output_padding(d, x.shape, w.shape, conv), d.activation()
    problem = ops.convolve_transposed(x, w, bias, *settings)
    if kind == "backward":
        dy = d.tensor(problem.y.shape)
        reserve = d.tensor(dy.shape, writable=True) if problem.activation and d.flag() else None
        problem = ops.convolve_transposed_backward(x, w, dy, bias, reserve, *settings)
    return d.case(_as_training(problem) if kind == "training" else problem, FINITE)


def _fixed(kind: str, dtype: DType) -> Iterator[Case]:
    def case(x: TensorSpec, w: TensorSpec, data: Data, *settings: Any) -> Case:
        bias = TensorSpec((w.shape[1] * settings[0].groups,), dtype)
        problem = ops.convolve_transposed(x, w, bias, *settings)
        if kind == "backward":
            problem = ops.convolve_transposed_backward(x, w, problem.y, bias, None, *settings)
        return Case(_as_training(problem) if kind == "training" else problem, data=data)

    conv, x = ConvolutionDescriptor, typical_image(dtype)
    yield case(x, x.like((8, 4, 4, 4)), Data.NORMAL, conv(padding=1, stride=2), 0, None)
    x, w = x.like((2, 4, 3, 4)), x.like((4, 3, 3, 2))
    yield case(x, w, Data.INTEGERS, conv(padding=1, stride=2, groups=2), 1, "relu")
    yield case(x, w, Data.NORMAL, conv(padding=1, dilation=3), (2, 1), "gelu")  # beyond the stride
    yield case(x, w, Data.INTEGERS, conv(padding="same", stride=(2, 3)), 0, None)


def _direction(problem: TransposedConvolutionProblem, kind: str) -> ConvolutionProblem:
    return attrs.evolve(problem.plain, kind=kind)


def _terms(problem: TransposedConvolutionProblem) -> int:
    others = ("forward", "backward_filter") if problem.kind == "backward" else ()
    return max(terms(_direction(problem, kind)) for kind in ("backward_data", *others))


# Bounds


def _total(problem: TransposedConvolutionProblem, given: Context) -> tuple[Array, Any]:
    step = _direction(problem, "backward_data")
    operands = Context(**vars(given) | {"dy": extended(problem, given.x)})
    total, error = operands.oracle(step)["dx"], sums.linear(step, operands)["dx"]
    if given.bias is not None:  # the convolution may be rounded first
        total, error = total + over_batch(given.bias, total), error + rounding(total, problem.dtype)
    return total, error


def _bound_backward(problem: TransposedConvolutionProblem, given: Context) -> Errors:
    dtype, activation = problem.dtype, problem.activation
    dtotal, _, error, is_wild = total_gradient(_total, problem, given)
    x, exact = extended(problem, given.x), given.exact and not activation
    operands = Context(x=dtotal, w=given.w, dy=x, traits=given.traits, exact=exact)

    def product(kind: str) -> Any:
        step = _direction(problem, kind)
        [own] = sums.linear(step, operands).values()
        [inherited] = operands.oracle(step, x=error, w=abs(given.w), dy=abs(x)).values()
        return own + inherited

    spatial = tuple(range(2, dtotal.ndim))
    of_dx = product("forward")[tuple(map(slice, given.x.shape))]
    others, count = (0, *spatial), dtotal.size // dtotal.shape[1]
    of_dbias = error.sum(others) + sum_error(count, abs(dtotal).sum(others), dtype)
    return {
        "dx": numpy.where(is_wild.any((1, *spatial), keepdims=True), UNDECIDED, of_dx),
        "dw": numpy.where(is_wild.any(), UNDECIDED, product("backward_filter")),
        "dbias": numpy.where(is_wild.any(others), UNDECIDED, of_dbias),
    }


def _checks(kind: str, bound: Any, **more: Any) -> Checks:
    draw, fixed = partial(_draw, kind), partial(_fixed, kind)
    return Checks(draw, bound, fixed, terms=_terms, infinities=False, **more)


register_checks(ops.CONVOLVE_TRANSPOSED, _checks("forward", partial(forward_bound, _total)))
register_checks(
    ops.CONVOLVE_TRANSPOSED_TRAINING, _checks("training", partial(forward_bound, _total))
)
register_checks(
    ops.CONVOLVE_TRANSPOSED_BACKWARD, _checks("backward", _bound_backward, forward=_as_training)
)
