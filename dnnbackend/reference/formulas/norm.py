"""Layer norm and group norm. They differ in which elements share statistics and parameters."""

from types import SimpleNamespace

import numpy

from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.ops.group_norm import (
    GROUP_NORM,
    GROUP_NORM_BACKWARD,
    GROUP_NORM_TRAINING,
    GroupNormProblem,
)
from dnnbackend.ops.layer_norm import LAYER_NORM, LAYER_NORM_BACKWARD, LAYER_NORM_TRAINING
from dnnbackend.ops.norm import NormProblem
from dnnbackend.reference.formulas.activation import apply, slope
from dnnbackend.reference.formulas.reduce import total
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import Shape


def as_rows(problem: NormProblem, values: Array) -> Array:
    """Values in the shape of `x`, with one row for the elements that share their statistics."""
    return values.reshape(-1, problem.count)


def row_means(rows: Array) -> Array:
    return numpy.asarray(total(rows, 1) / rows.shape[1])


def parameter_shape(problem: NormProblem) -> Shape:
    """The shape in which a parameter broadcasts over `x`."""
    x = problem.x
    if isinstance(problem, GroupNormProblem):
        return 1, x.shape[1], *[1] * (x.rank - 2)
    leading = len(problem.statistics_shape)
    return *[1] * leading, *x.shape[leading:]


def parameter_sums(problem: NormProblem, values: Array) -> Array:
    """Sums the values that share an element of a parameter."""
    return total(values, tuple(at for at, size in enumerate(parameter_shape(problem)) if size == 1))


def activation_of(problem: NormProblem) -> Activation:
    return problem.activation if isinstance(problem, GroupNormProblem) else IDENTITY


def normalised(problem: NormProblem, x: Array) -> tuple[Array, Array, Array]:
    """`x` normalised; and each row's mean and inverse deviation."""
    rows = as_rows(problem, x)
    mean = row_means(rows) if problem.is_centred else numpy.zeros_like(rows[:, :1])
    inv_std = 1 / numpy.sqrt(row_means((rows - mean) ** 2) + problem.epsilon)
    return ((rows - mean) * inv_std).reshape(x.shape), mean, inv_std


def scaled(problem: NormProblem, given: SimpleNamespace, values: Array) -> Array:
    return values if given.scale is None else values * given.scale.reshape(parameter_shape(problem))


def affine(problem: NormProblem, given: SimpleNamespace, unit: Array) -> Array:
    y = scaled(problem, given, unit)
    return y if given.offset is None else y + given.offset.reshape(parameter_shape(problem))


def _outputs(problem: NormProblem, **results: Array) -> dict[str, Array]:
    """Those that the problem has, each in its own shape."""
    return {n: results[n].reshape(problem.operands[n].shape) for n in problem.output_names}


@register_formula(LAYER_NORM)
@register_formula(LAYER_NORM_TRAINING)
@register_formula(GROUP_NORM)
@register_formula(GROUP_NORM_TRAINING)
def forward(problem: NormProblem, given: SimpleNamespace) -> dict[str, Array]:
    unit, mean, inv_std = normalised(problem, given.x)
    y = apply(activation_of(problem), affine(problem, given, unit))
    return _outputs(problem, y=y, saved_mean=mean, saved_inv_std=inv_std)


@register_formula(LAYER_NORM_BACKWARD)
@register_formula(GROUP_NORM_BACKWARD)
def backward(problem: NormProblem, given: SimpleNamespace) -> dict[str, Array]:
    unit, _, inv_std = normalised(problem, given.x)
    dy = given.dy
    if activation := activation_of(problem):
        dy = dy * slope(activation, affine(problem, given, unit))
    dunit, rows = as_rows(problem, scaled(problem, given, dy)), as_rows(problem, unit)
    through_mean = row_means(dunit) if problem.is_centred else 0
    return _outputs(
        problem,
        dx=inv_std * (dunit - through_mean - rows * row_means(dunit * rows)),
        dscale=parameter_sums(problem, dy * unit),
        doffset=parameter_sums(problem, dy),
    )
