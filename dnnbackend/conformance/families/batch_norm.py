"""Checks of batch norm. Its bounds are scaled by the terms before they cancel."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
import numpy

from dnnbackend.conformance.bounds.model import Context, Errors, rounding, roundoff
from dnnbackend.conformance.case import FINITE, Case, Data, typical_image
from dnnbackend.conformance.families.activation import through, total_activation
from dnnbackend.conformance.families.normalisation import Inexact, Normalisation
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import batch_norm as ops
from dnnbackend.ops.batch_norm import BatchNorm, BatchNormProblem, parameter_dtype
from dnnbackend.ops.features import Feature
from dnnbackend.ops.problem import Problem
from dnnbackend.reference.formulas.batch_norm import backward_statistics, over_batch, total
from dnnbackend.runtime.dtypes import Array, DType, accumulator
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.support.describing import describe

if TYPE_CHECKING:
    from dnnbackend.conformance.strategies.builder import CaseBuilder


VARIANCES = {"variance": (0.25, 2.0)}
_FOR_STATISTICS = (*FINITE, Data.LARGE_MEAN)


# Cases


def _operands(d: CaseBuilder) -> tuple[TensorSpec, TensorSpec | None, list[TensorSpec]]:
    """x, the side input, and the four parameters."""
    shape = d.image(2, 2, 0, 1, 3)
    side = d.tensor(shape) if d.has(Feature.SIDE_INPUT, 3) else None
    return d.tensor(shape), side, d.norm_parameters(shape)


def _draw_inference(d: CaseBuilder) -> Case:
    x, side, (scale, offset, mean, variance) = _operands(d)
    settings = d.epsilon(), d.activation()
    return d.case(ops.batch_norm_inference(x, scale, offset, mean, variance, side, *settings))


def _draw_training(d: CaseBuilder) -> Case:
    x, side, (scale, offset, *running) = _operands(d)
    mean, variance = (None, None) if d.sometimes(4) else running
    settings = d.epsilon(), total_activation(d)
    problem = ops.batch_norm_training(x, scale, offset, mean, variance, side, *settings)
    return d.case(problem, _FOR_STATISTICS, factor=d.pick(0.1, 1.0, 0.75, 0.0))


def _draw_backward(d: CaseBuilder) -> Case:
    x, side, (scale, offset, *statistics) = _operands(d)
    frozen = d.has(Feature.FROZEN, 4)
    mean, variance = statistics if frozen else (None, None)
    saved_mean, saved_inv_std = (None, None) if frozen or d.sometimes(4) else statistics
    y = d.tensor(x.shape, writable=True) if d.flag() else None
    given = x, d.tensor(x.shape), scale, offset, mean, variance, saved_mean, saved_inv_std, y, side
    problem = ops.batch_norm_backward(*given, d.epsilon(), total_activation(d), frozen)
    return d.case(problem, FINITE)


def _fixed(kind: str, dtype: DType) -> Iterator[Case]:
    x, vector = typical_image(dtype), TensorSpec((8,), parameter_dtype(dtype))
    for each in dict.fromkeys([vector, TensorSpec(vector.shape, dtype)]):  # and narrow ones
        norm = BatchNorm(each, each, each, each)
        arguments = (x, x, norm, vector, vector) if kind == "backward" else (x, norm)
        problem = describe(f"batch_norm_{kind}", *arguments)
        yield Case(problem)
        if kind == "training" and each is vector:
            yield Case(problem, data=Data.LARGE_MEAN)


def _forward(problem: BatchNormProblem) -> Problem:
    kind = "inference" if problem.frozen else "training"
    saved = problem.scale
    if saved.dtype != parameter_dtype(problem.dtype):
        saved = saved.like(dtype=parameter_dtype(problem.dtype))
    return attrs.evolve(problem, kind=kind, y=problem.x, saved_mean=saved, saved_inv_std=saved)


# Bounds


def normalised(x: Array, error: Any, given: Context, epsilon: float, dtype: DType) -> Any:
    """The values and error after batch norm with given statistics."""
    gain = over_batch(given.scale / numpy.sqrt(given.variance + epsilon), x)
    mean, offset = over_batch(given.mean, x), over_batch(given.offset, x)
    magnitude = (abs(x) + abs(mean)) * abs(gain) + abs(offset)
    error = error * abs(gain) + 8 * roundoff(accumulator(dtype)) * magnitude
    return (x - mean) * gain + offset, error


def _bound_inference(problem: BatchNormProblem, given: Context) -> Errors:
    y, error = normalised(given.x, 0, given, problem.epsilon, problem.dtype)
    if given.side_input is not None:
        y = y + given.side_input
        error += rounding(y, accumulator(problem.dtype))
    return {"y": through(problem.activation, y, error, problem.dtype)}


def _normalisation(problem: BatchNormProblem) -> Normalisation:
    def average(values: Array) -> Array:
        return over_batch(total(problem, values) / problem.count, values)

    return Normalisation(average, problem.count, problem.dtype)


def _before_activation(norm: Normalisation, unit: Inexact, given: Context) -> Inexact:
    scale, offset = over_batch(given.scale, given.x), over_batch(given.offset, given.x)
    return norm.affine(unit, scale, offset, 0 if given.side_input is None else given.side_input)


def _bound_training(problem: BatchNormProblem, given: Context) -> Errors:
    norm, shape = _normalisation(problem), problem.scale.shape
    found = norm.statistics(given.x, problem.epsilon, given.traits)
    z = _before_activation(norm, norm.unit(given.x, found.mean, found.inv_std), given)
    mean, variance, inv_std = (Inexact(v.reshape(shape), e.reshape(shape)) for v, e in found)
    errors = {"y": through(problem.activation, z.value, z.error, problem.dtype)}
    errors |= {"saved_mean": mean.error, "saved_inv_std": inv_std.error}
    if problem.updated:
        blend = 4 * norm.roundoff
        errors["mean"] = given.factor * mean.error + blend * (abs(given.mean) + abs(mean.value))
        errors["variance"] = 2 * given.factor * variance.error + blend * (
            given.variance + 2 * variance.value
        )
    return errors


def _bound_backward(problem: BatchNormProblem, given: Context) -> Errors:
    x, norm = given.x, _normalisation(problem)
    if given.saved_mean is None and not problem.frozen:
        mean, _, inv_std = norm.statistics(x, problem.epsilon, given.traits)
    else:
        centre, gain = (over_batch(each, x) for each in backward_statistics(problem, given))
        mean, inv_std = Inexact(centre, 0), Inexact(gain, 4 * norm.roundoff * gain)
    unit = norm.unit(x, mean, inv_std)
    z = _before_activation(norm, unit, given)
    dz = norm.activation_gradient(problem.activation, z, given.dy)
    doffset, dscale = norm.sums(dz, unit, partial(total, problem), problem.count)
    inner = dz if problem.frozen else norm.through_statistics(dz, unit)
    of_dx = over_batch(abs(given.scale), x) * norm.dx_error(inner, inv_std)
    return {"dx": of_dx, "dscale": dscale.error, "doffset": doffset.error, "dside": dz.error}


register_checks(
    ops.BATCH_NORM_INFERENCE,
    Checks(_draw_inference, _bound_inference, partial(_fixed, "inference"), ranges=VARIANCES),
)
register_checks(
    ops.BATCH_NORM_TRAINING,
    Checks(_draw_training, _bound_training, partial(_fixed, "training"), ranges=VARIANCES),
)
register_checks(
    ops.BATCH_NORM_BACKWARD,
    Checks(
        _draw_backward,
        _bound_backward,
        partial(_fixed, "backward"),
        forward=_forward,
        ranges=VARIANCES,
    ),
)
