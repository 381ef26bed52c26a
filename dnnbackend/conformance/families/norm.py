"""Checks of layer norm and group norm."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
import numpy

from dnnbackend.conformance.bounds.model import UNDECIDED, Context, Errors
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.families import rows
from dnnbackend.conformance.families.activation import through, total_activation
from dnnbackend.conformance.families.normalisation import Inexact, Normalisation, Statistics
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import group_norm, layer_norm
from dnnbackend.ops.layer_norm import RMS
from dnnbackend.ops.norm import (
    NORM_OFFSET,
    NORM_SCALE,
    SHARING_A_PARAMETER,
    WIDE_PARAMETERS,
    WITHIN_GROUP,
    NormProblem,
)
from dnnbackend.ops.operation import Operation
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.formulas.norm import as_outputs, group_means, parameters
from dnnbackend.reference.formulas.reduce import total
from dnnbackend.runtime.dtypes import DType, accumulator
from dnnbackend.runtime.spec import Shape, TensorSpec

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder

# Forward problems, from which the other kinds' are made.
_Draw = Callable[["CaseBuilder", str], NormProblem]
_Fixed = Callable[[DType], Iterator[NormProblem]]


# Cases


def _parameters(d: CaseBuilder, shape: Shape) -> list[TensorSpec | None]:
    """Scale and offset. Most cases have both, and their types may differ."""
    dtypes = [d.dtype, d.dtype]
    if d.has(WIDE_PARAMETERS, 3):
        dtypes = d.shuffled(accumulator(d.dtype), d.pick(*[accumulator(d.dtype)] * 3, d.dtype))
    return [
        None if feature in d.scope.without or d.sometimes(4) else d.parameter(shape, dtype)
        for feature, dtype in zip((NORM_SCALE, NORM_OFFSET), dtypes, strict=True)
    ]


def _draw_layer_norm(d: CaseBuilder, kind: str) -> NormProblem:
    shape = rows.stretched(d, rows.draw_shape(d), -1)
    axis = d.pick(-1, -1, *range(0 if shape[0] else 1, len(shape)))
    scale, offset = _parameters(d, shape[axis:])
    x = rows.row_major(d, shape)
    return layer_norm.layer_norm(x, scale, offset, axis, d.epsilon(), d.has(RMS, 3))


def _draw_group_norm(d: CaseBuilder, kind: str) -> NormProblem:
    shape = d.image(2, 2, 1, 0, 3)
    shape = rows.stretched(d, shape, d.pick(-1, -1, 1))
    channels = shape[1]
    groups = d.pick(1, *[each for each in (2, 3, 4, 32, channels) if channels % each == 0])
    scale, offset = _parameters(d, (channels,))
    activation = total_activation(d) if kind == "backward" else d.activation()
    return group_norm.group_norm(d.tensor(shape), scale, offset, groups, d.epsilon(), activation)


def _as_kind(forward: NormProblem, kind: str, dy: TensorSpec, saves: bool = True) -> NormProblem:
    training = forward.as_training()
    if kind == "backward":
        saved = (training.saved_mean, training.saved_inv_std) if saves else (None, None)
        return forward.as_backward(dy, *saved)
    return training if kind == "training" else forward


def _draw(draw_forward: _Draw, kind: str, d: CaseBuilder) -> Case:
    forward = draw_forward(d, kind)
    dy = d.tensor(forward.x.shape) if forward.images else rows.row_major(d, forward.x.shape)
    problem = _as_kind(forward, kind, dy, saves=not d.sometimes(3))
    saved = {name: problem.operands[name] for name in problem.input_names if "saved" in name}
    saved = {name: d.parameter(spec.shape, spec.dtype) for name, spec in saved.items()}
    return d.case(problem.with_operands(saved), rows.EVERY_DATA)


def _fixed_layer_norms(dtype: DType) -> Iterator[NormProblem]:
    x, vector = TensorSpec((2, 6, 24), dtype), TensorSpec((24,), dtype)
    yield layer_norm.layer_norm(x, vector, vector, -1, 1e-5, rms=False)
    yield layer_norm.layer_norm(x, vector, None, -1, 0.1, rms=True)


def _fixed_group_norms(dtype: DType) -> Iterator[NormProblem]:
    vector = TensorSpec((8,), dtype)
    x = TensorSpec((16, 8, 3, 4), dtype)  # MIOpen declines fewer than 32 groups in all
    yield group_norm.group_norm(x, vector, vector, 2, 1e-5, None)
    yield group_norm.group_norm(TensorSpec((3, 8, 5), dtype), vector, vector, 4, 0.1, "gelu")


def _fixed(forwards: _Fixed, kind: str, dtype: DType) -> Iterator[Case]:
    for forward, saves in zip(forwards(dtype), (True, False), strict=True):
        problem = _as_kind(forward, kind, forward.x, saves)
        for data in Data.NORMAL, Data.LARGE_MEAN, Data.WIDE, Data.NON_FINITE:
            yield Case(problem, data=data)


def _training(problem: NormProblem) -> NormProblem:
    return attrs.evolve(problem, kind="forward").as_training()


# Bounds


def _unit(problem: NormProblem, given: Context) -> tuple[Normalisation, Statistics, Inexact]:
    """A backward pass may find the statistics again even if they were saved."""
    x = given.x.reshape(problem.grouped_shape)
    norm = Normalisation(group_means, problem.count, problem.dtype, problem.is_centred)
    # A kernel may take its sums about any one element of the group.
    shift = abs(x - group_means(x)).max(WITHIN_GROUP, keepdims=True) if problem.is_centred else 0
    found = norm.statistics(x, problem.epsilon, given.traits, shift)
    return norm, found, norm.unit(x, found.mean, found.inv_std)


def _bound(problem: NormProblem, given: Context) -> Errors:
    norm, (mean, variance, inv_std), unit = _unit(problem, given)
    z = norm.affine(unit, *parameters(problem, given))
    of_y = through(problem.activation, z.value, z.error, problem.dtype)
    # A difference of two sums can come out negative, and then has no root.
    is_lost = variance.value + problem.epsilon <= variance.error
    is_lost &= Trait.ONE_PASS_VARIANCE in given.traits
    return as_outputs(
        problem,
        y=numpy.where(is_lost, UNDECIDED, of_y),
        # A running mean turns an infinity into NaN.
        saved_mean=numpy.where(numpy.isinf(mean.value), UNDECIDED, mean.error),
        saved_inv_std=numpy.where(is_lost, UNDECIDED, inv_std.error),
    )


def _bound_backward(problem: NormProblem, given: Context) -> Errors:
    (norm, found, unit), shape = _unit(problem, given), problem.grouped_shape
    scale, offset = parameters(problem, given)
    z = norm.affine(unit, scale, offset)
    dz = norm.activation_gradient(problem.activation, z, given.dy.reshape(shape))
    count = math.prod(shape[axis] for axis in SHARING_A_PARAMETER)
    doffset, dscale = norm.sums(dz, unit, partial(total, axes=SHARING_A_PARAMETER), count)
    inner = norm.through_statistics(Inexact(abs(scale) * dz.value, abs(scale) * dz.error), unit)
    of_dx = norm.dx_error(inner, found.inv_std)
    return as_outputs(problem, dx=of_dx, dscale=dscale.error, doffset=doffset.error)


def _register(draw: _Draw, fixed: _Fixed, *operations: Operation[Any]) -> None:
    for operation in operations:
        [kind] = operation.kinds
        is_backward = kind == "backward"
        checks = Checks(
            partial(_draw, draw, kind),
            _bound_backward if is_backward else _bound,
            partial(_fixed, fixed, kind),
            terms=lambda problem: problem.count,
            forward=_training if is_backward else None,
            infinities=not is_backward,
        )
        register_checks(operation, checks)


_register(
    _draw_layer_norm,
    _fixed_layer_norms,
    layer_norm.LAYER_NORM,
    layer_norm.LAYER_NORM_TRAINING,
    layer_norm.LAYER_NORM_BACKWARD,
)
_register(
    _draw_group_norm,
    _fixed_group_norms,
    group_norm.GROUP_NORM,
    group_norm.GROUP_NORM_TRAINING,
    group_norm.GROUP_NORM_BACKWARD,
)
