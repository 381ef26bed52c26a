"""Layer norm and group norm. They differ only in their `grouped_shape`."""

from types import SimpleNamespace
from typing import Any

import numpy

from dnnbackend.ops.group_norm import GROUP_NORM, GROUP_NORM_BACKWARD, GROUP_NORM_TRAINING
from dnnbackend.ops.layer_norm import LAYER_NORM, LAYER_NORM_BACKWARD, LAYER_NORM_TRAINING
from dnnbackend.ops.norm import SHARING_A_PARAMETER, WITHIN_GROUP, NormProblem
from dnnbackend.reference.formulas.activation import apply, slope
from dnnbackend.reference.formulas.reduce import total
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array


def group_means(values: Array) -> Array:
    return numpy.asarray(total(values, WITHIN_GROUP) / (values.shape[2] * values.shape[3]))


def parameters(problem: NormProblem, given: SimpleNamespace) -> tuple[Any, Any]:
    """The scale and the offset, or what stands for an absent one."""
    shape = problem.parameter_shape
    scale = 1 if given.scale is None else given.scale.reshape(shape)
    return scale, 0 if given.offset is None else given.offset.reshape(shape)


def _normalised(problem: NormProblem, x: Array) -> tuple[Array, Any, Array]:
    """`x` normalised; and each group's mean and inverse deviation."""
    x = x.reshape(problem.grouped_shape)
    mean = group_means(x) if problem.is_centred else 0
    centred = x - mean
    inv_std = 1 / numpy.sqrt(group_means(centred**2) + problem.epsilon)
    return centred * inv_std, mean, inv_std


def as_outputs(problem: NormProblem, **results: Array) -> dict[str, Array]:
    """Those of the results that the problem has, each in its operand's shape."""
    return {n: results[n].reshape(problem.operands[n].shape) for n in problem.output_names}


@register_formula(LAYER_NORM)
@register_formula(LAYER_NORM_TRAINING)
@register_formula(GROUP_NORM)
@register_formula(GROUP_NORM_TRAINING)
def forward(problem: NormProblem, given: SimpleNamespace) -> dict[str, Array]:
    unit, mean, inv_std = _normalised(problem, given.x)
    scale, offset = parameters(problem, given)
    y = apply(problem.activation, unit * scale + offset)
    return as_outputs(problem, y=y, saved_mean=mean, saved_inv_std=inv_std)


@register_formula(LAYER_NORM_BACKWARD)
@register_formula(GROUP_NORM_BACKWARD)
def backward(problem: NormProblem, given: SimpleNamespace) -> dict[str, Array]:
    unit, _, inv_std = _normalised(problem, given.x)
    scale, offset = parameters(problem, given)
    dy = given.dy.reshape(unit.shape)
    if problem.activation:
        dy = dy * slope(problem.activation, unit * scale + offset)
    dunit = dy * scale
    through_mean = group_means(dunit) if problem.is_centred else 0
    return as_outputs(
        problem,
        dx=inv_std * (dunit - through_mean - unit * group_means(dunit * unit)),
        dscale=total(dy * unit, SHARING_A_PARAMETER),
        doffset=total(dy, SHARING_A_PARAMETER),
    )
