"""Checks of batch norm. Its bounds are scaled by the terms before they cancel."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
import numpy

from dnnbackend.conformance.bounds.model import Context, Errors, rounding, roundoff, sum_error
from dnnbackend.conformance.case import FINITE, Case, Data, typical_image
from dnnbackend.conformance.families.activation import slope_error, through
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.ops import batch_norm as ops
from dnnbackend.ops.activation import Activation
from dnnbackend.ops.batch_norm import BatchNorm, BatchNormProblem, parameter_dtype
from dnnbackend.ops.features import Feature
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.formulas.activation import slope
from dnnbackend.reference.formulas.batch_norm import (
    backward_statistics,
    over_batch,
    statistics,
    total,
)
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


def _total_activation(d: CaseBuilder) -> Activation | None:
    """One that is defined everywhere: a root's NaN would spread over the whole channel."""
    activation = d.activation()
    if activation and activation.mode in ("log", "sqrt", "exp"):  # so would exp's overflow
        return Activation("silu")
    return (
        attrs.evolve(activation, gamma=2.0) if activation and activation.gamma % 1 else activation
    )


def _draw_inference(d: CaseBuilder) -> Case:
    x, side, (scale, offset, mean, variance) = _operands(d)
    settings = d.epsilon(), d.activation()
    return d.case(ops.batch_norm_inference(x, scale, offset, mean, variance, side, *settings))


def _draw_training(d: CaseBuilder) -> Case:
    x, side, (scale, offset, *running) = _operands(d)
    mean, variance = (None, None) if d.sometimes(4) else running
    settings = d.epsilon(), _total_activation(d)
    problem = ops.batch_norm_training(x, scale, offset, mean, variance, side, *settings)
    return d.case(problem, _FOR_STATISTICS, factor=d.pick(0.1, 1.0, 0.75, 0.0))


def _draw_backward(d: CaseBuilder) -> Case:
    x, side, (scale, offset, *statistics) = _operands(d)
    frozen = d.has(Feature.FROZEN, 4)
    mean, variance = statistics if frozen else (None, None)
    saved_mean, saved_inv_std = (None, None) if frozen or d.sometimes(4) else statistics
    y = d.tensor(x.shape, writable=True) if d.flag() else None
    given = x, d.tensor(x.shape), scale, offset, mean, variance, saved_mean, saved_inv_std, y, side
    problem = ops.batch_norm_backward(*given, d.epsilon(), _total_activation(d), frozen)
    return d.case(problem, FINITE)


def _fixed(kind: str, dtype: DType) -> Iterator[Case]:
    x, vector = typical_image(dtype), TensorSpec((8,), parameter_dtype(dtype))
    norm = BatchNorm(vector, vector, vector, vector)
    arguments = (x, x, norm, vector, vector) if kind == "backward" else (x, norm)
    problem = describe(f"batch_norm_{kind}", *arguments)
    yield Case(problem)
    if kind == "training":
        yield Case(problem, data=Data.LARGE_MEAN)


def _forward(problem: BatchNormProblem) -> Problem:
    kind, saved = "inference" if problem.frozen else "training", problem.scale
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


def _statistics_errors(problem: BatchNormProblem, given: Context) -> tuple[Any, Any, Any]:
    """The errors of the batch's mean, variance and inverse standard deviation."""
    x, count, dtype = given.x, problem.count, problem.dtype
    mean, variance = statistics(problem, x)
    of_mean = sum_error(count + 1, total(problem, abs(x)) / count, dtype)
    of_variance = sum_error(count + 4, variance, dtype) + of_mean**2
    # x - mean may use a mean that is updated as it goes; each rounding of it reaches the square.
    of_variance += 8 * roundoff(accumulator(dtype)) * abs(mean) * numpy.sqrt(variance)
    if Trait.ONE_PASS_VARIANCE in given.traits:
        of_variance += sum_error(count + 4, mean**2, dtype) + 2 * abs(mean) * of_mean
    largest = 1 / numpy.sqrt(numpy.maximum(variance - of_variance, 0) + problem.epsilon)
    inv_std = (variance + problem.epsilon) ** -0.5
    smallest = (variance + of_variance + problem.epsilon) ** -0.5  # dominates where variance is 0
    of_inv_std = numpy.maximum(largest - inv_std, inv_std - smallest)
    return of_mean, of_variance, of_inv_std + 8 * roundoff(accumulator(dtype)) * largest


def _unit(
    x: Array, mean: Array, inv_std: Array, of_mean: Any, of_inv_std: Any, dtype: DType
) -> Any:
    """`(x - mean) * inv_std` and its error."""
    mean, inv_std, of_mean, of_inv_std = (
        over_batch(v, x) for v in (mean, inv_std, of_mean, of_inv_std)
    )
    error = of_mean * (inv_std + of_inv_std) + abs(x - mean) * of_inv_std
    return (x - mean) * inv_std, error + 8 * roundoff(accumulator(dtype)) * (
        abs(x) + abs(mean)
    ) * inv_std


def _before_activation(unit: Array, of_unit: Array, given: Context, dtype: DType) -> Any:
    scale, offset = over_batch(given.scale, unit), over_batch(given.offset, unit)
    side = 0 if given.side_input is None else given.side_input
    error = abs(scale) * of_unit + 4 * roundoff(accumulator(dtype)) * (abs(offset) + abs(side))
    return unit * scale + offset + side, error


def _bound_training(problem: BatchNormProblem, given: Context) -> Errors:
    (mean, variance), dtype = statistics(problem, given.x), problem.dtype
    of_mean, of_variance, of_inv_std = _statistics_errors(problem, given)
    unit = _unit(given.x, mean, (variance + problem.epsilon) ** -0.5, of_mean, of_inv_std, dtype)
    z, of_z = _before_activation(unit[0], unit[1], given, dtype)
    errors = {"y": through(problem.activation, z, of_z, dtype)}
    errors |= {"saved_mean": of_mean, "saved_inv_std": of_inv_std}
    if problem.updated:
        blend = 4 * roundoff(accumulator(dtype))
        errors["mean"] = given.factor * of_mean + blend * (abs(given.mean) + abs(mean))
        errors["variance"] = 2 * given.factor * of_variance + blend * (
            given.variance + 2 * variance
        )
    return errors


def _bound_backward(problem: BatchNormProblem, given: Context) -> Errors:
    x, count, dtype = given.x, problem.count, problem.dtype
    mean, inv_std = backward_statistics(problem, given)
    of_mean, of_inv_std = 0 * mean, 4 * roundoff(accumulator(dtype)) * inv_std
    if given.saved_mean is None and not problem.frozen:
        of_mean, _, of_inv_std = _statistics_errors(problem, given)
    unit, of_unit = _unit(x, mean, inv_std, of_mean, of_inv_std, dtype)
    z, of_z = _before_activation(unit, of_unit, given, dtype)
    dz = abs(given.dy * slope(problem.activation, z))
    of_dz = abs(given.dy) * slope_error(problem.activation, z, of_z, dtype)

    doffset, dscale = total(problem, dz), total(problem, dz * abs(unit))
    of_doffset = total(problem, of_dz) + sum_error(count, doffset, dtype)
    of_dscale = total(problem, of_dz * (abs(unit) + of_unit) + dz * of_unit)
    of_dscale += sum_error(count + 2, dscale, dtype)
    inner, of_inner = dz, of_dz
    if not problem.frozen:
        inner = dz + (over_batch(doffset, x) + abs(unit) * over_batch(dscale, x)) / count
        spread = (abs(unit) + of_unit) * over_batch(of_dscale, x) + of_unit * over_batch(dscale, x)
        of_inner = of_dz + (over_batch(of_doffset, x) + spread) / count
    gain = over_batch(abs(given.scale) * (inv_std + of_inv_std), x)
    of_dx = gain * (of_inner + 8 * roundoff(accumulator(dtype)) * inner)
    of_dx += over_batch(abs(given.scale) * of_inv_std, x) * inner
    return {"dx": of_dx, "dscale": of_dscale, "doffset": of_doffset, "dside": of_dz}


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
