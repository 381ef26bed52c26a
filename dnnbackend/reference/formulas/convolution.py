"""Convolution as a sum over taps `t`: `y[n, k, p] += w[k, c, t] * x[n, c, p * s + t * d]`."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy

from dnnbackend.ops import convolution as problems
from dnnbackend.ops.composite import (
    CONVOLVE_QUANTIZED,
    MATMUL_QUANTIZED,
    SEPARABLE_CONVOLVE,
    QuantizedProblem,
    SeparableProblem,
)
from dnnbackend.ops.convolution import (
    CONVOLVE,
    CONVOLVE_BACKWARD_DATA,
    CONVOLVE_BACKWARD_FILTER,
    ConvolutionBase,
    ConvolutionProblem,
)
from dnnbackend.ops.fused_convolution import FUSED_CONVOLVE, FusedConvolutionProblem
from dnnbackend.ops.window import interior
from dnnbackend.reference.formulas.activation import apply
from dnnbackend.reference.formulas.batch_norm import normalise, over_batch
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.reference.formulas.windows import Index, pad, padded_shape, taps
from dnnbackend.runtime.dtypes import Array


def _taps(problem: ConvolutionBase) -> Iterator[tuple[tuple[Any, ...], Index]]:
    """For each tap, its index in the filter and the index of the padded inputs that it reads."""
    conv, window = problem.conv, problem.w.shape[2:]
    for tap, met in taps(window, problem.y.shape[2:], conv.stride, conv.dilation):
        yield (..., *(-1 - at if conv.flip_filter else at for at in tap)), met


def _grouped(array: Array, axis: int, groups: int) -> Array:
    """Splits a channel axis into (group, channel within the group)."""
    shape = array.shape
    return array.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])


@register_formula(CONVOLVE)
def convolve(problem: ConvolutionBase, given: SimpleNamespace) -> dict[str, Array]:
    groups = problem.conv.groups
    x, w = pad(given.x, problem.conv.padding), _grouped(given.w, 0, groups)
    y = numpy.zeros(problem.y.shape, x.dtype)
    for tap, met in _taps(problem):
        term = numpy.einsum("gkc,ngc...->ngk...", w[tap], _grouped(x[met], 1, groups))
        y += term.reshape(y.shape)
    return {"y": y}


@register_formula(CONVOLVE_BACKWARD_DATA)
def convolve_backward_data(problem: ConvolutionProblem, given: SimpleNamespace) -> dict[str, Array]:
    groups, pads, shape = problem.conv.groups, problem.conv.padding, problem.x.shape
    dy, w = _grouped(given.dy, 1, groups), _grouped(given.w, 0, groups)
    dx = numpy.zeros(padded_shape(shape, pads, dy.dtype), dy.dtype)
    for tap, met in _taps(problem):
        dx[met] += numpy.einsum("gkc,ngk...->ngc...", w[tap], dy).reshape(dx[met].shape)
    return {"dx": dx[interior(shape[2:], pads)]}


@register_formula(CONVOLVE_BACKWARD_FILTER)
def convolve_backward_filter(
    problem: ConvolutionProblem, given: SimpleNamespace
) -> dict[str, Array]:
    groups = problem.conv.groups
    x, dy = pad(given.x, problem.conv.padding), _grouped(given.dy, 1, groups)
    spatial = "dhw"[: x.ndim - 2]
    dw = numpy.zeros(problem.w.shape, x.dtype)
    for tap, met in _taps(problem):
        term = numpy.einsum(f"ngk{spatial},ngc{spatial}->gkc", dy, _grouped(x[met], 1, groups))
        dw[tap] = term.reshape(dw.shape[:2])
    return {"dw": given.dw + dw if problem.accumulate else dw}


def epilogue(problem: FusedConvolutionProblem, given: SimpleNamespace, y: Array) -> Array:
    """The steps of a fused convolution that follow the convolution."""
    if given.conv_scale != 1:
        y = given.conv_scale * y
    if given.bias is not None:
        y = y + over_batch(given.bias, y)
    if problem.epsilon is not None:
        y = normalise(y, given.scale, given.offset, given.mean, given.variance, problem.epsilon)
    if given.side_input is not None:
        y = y + given.side_scale * given.side_input
    return apply(problem.activation, y)


@register_formula(FUSED_CONVOLVE)
def fused_convolve(problem: FusedConvolutionProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": epilogue(problem, given, convolve(problem, given)["y"])}


@register_formula(SEPARABLE_CONVOLVE)
def separable_convolve(problem: SeparableProblem, given: SimpleNamespace) -> dict[str, Array]:
    first = problems.convolve(problem.x, problem.depthwise, problem.conv)
    middle = convolve(first, SimpleNamespace(x=given.x, w=given.depthwise))["y"]
    mixing = given.pointwise.reshape(given.pointwise.shape[:2])
    return {"y": numpy.einsum("kc,nc...->nk...", mixing, middle)}


@register_formula(CONVOLVE_QUANTIZED)
@register_formula(MATMUL_QUANTIZED)
def quantized(problem: QuantizedProblem, given: SimpleNamespace) -> dict[str, Array]:
    w = given.w * given.scales.reshape(problem.scales_shape)
    if isinstance(plain := problem.plain, ConvolutionProblem):
        return convolve(plain, SimpleNamespace(x=given.x, w=w))
    return {"y": given.x @ w}
