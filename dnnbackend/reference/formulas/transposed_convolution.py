"""Transposed convolution: the directions of convolution, with `x` and `y` exchanged."""

from types import SimpleNamespace

from dnnbackend.ops.transposed_convolution import (
    CONVOLVE_TRANSPOSED,
    CONVOLVE_TRANSPOSED_BACKWARD,
    CONVOLVE_TRANSPOSED_TRAINING,
    TransposedConvolutionProblem,
)
from dnnbackend.reference.formulas import convolution
from dnnbackend.reference.formulas.activation import apply, slope
from dnnbackend.reference.formulas.batch_norm import over_batch
from dnnbackend.reference.formulas.reduce import total
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.reference.formulas.windows import pad
from dnnbackend.runtime.dtypes import Array


def extended(problem: TransposedConvolutionProblem, x: Array) -> Array:
    """`x`, with zeros for any further results of the plain convolution."""
    sizes = zip(problem.plain.y.shape[2:], x.shape[2:], strict=True)
    return pad(x, tuple((0, full - size) for full, size in sizes))


def before_activation(problem: TransposedConvolutionProblem, given: SimpleNamespace) -> Array:
    operands = SimpleNamespace(dy=extended(problem, given.x), w=given.w)
    values = convolution.convolve_backward_data(problem.plain, operands)["dx"]
    return values if given.bias is None else values + over_batch(given.bias, values)


@register_formula(CONVOLVE_TRANSPOSED)
@register_formula(CONVOLVE_TRANSPOSED_TRAINING)
def forward(problem: TransposedConvolutionProblem, given: SimpleNamespace) -> dict[str, Array]:
    values = before_activation(problem, given)
    results = {"y": apply(problem.activation, values), "total": values}
    return {name: results[name] for name in problem.output_names}


@register_formula(CONVOLVE_TRANSPOSED_BACKWARD)
def backward(problem: TransposedConvolutionProblem, given: SimpleNamespace) -> dict[str, Array]:
    dtotal = given.dy
    if problem.activation:
        values = before_activation(problem, given) if given.total is None else given.total
        dtotal = dtotal * slope(problem.activation, values)
    operands = SimpleNamespace(x=dtotal, w=given.w, dy=extended(problem, given.x))
    results = {
        "dx": convolution.convolve(problem.plain, operands)["y"][tuple(map(slice, given.x.shape))],
        "dw": convolution.convolve_backward_filter(problem.plain, operands)["dw"],
        "dbias": total(dtotal, (0, *range(2, dtotal.ndim))).ravel(),
    }
    return {name: results[name] for name in problem.output_names}
