"""Bounds for batch norm and LRN, scaled by the terms before they cancel."""

from typing import Any

import numpy

from dnnbackend.conformance.bounds.model import Context, Errors, rounding, roundoff, sum_error
from dnnbackend.conformance.bounds.pointwise import slope_error, through
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.formulas.activation import slope
from dnnbackend.reference.formulas.batch_norm import (
    backward_statistics,
    over_batch,
    statistics,
    total,
)
from dnnbackend.reference.formulas.lrn import backward_terms
from dnnbackend.runtime.dtypes import Array, DType, accumulator


def normalised(x: Array, error: Any, given: Context, epsilon: float, dtype: DType) -> Any:
    """The values and error after batch norm with given statistics."""
    gain = over_batch(given.scale / numpy.sqrt(given.variance + epsilon), x)
    mean, offset = over_batch(given.mean, x), over_batch(given.offset, x)
    magnitude = (abs(x) + abs(mean)) * abs(gain) + abs(offset)
    error = error * abs(gain) + 8 * roundoff(accumulator(dtype)) * magnitude
    return (x - mean) * gain + offset, error


def batch_norm_inference(problem: BatchNormProblem, given: Context) -> Errors:
    y, error = normalised(given.x, 0, given, problem.epsilon, problem.dtype)
    if given.side_input is not None:
        y = y + given.side_input
        error += rounding(y, accumulator(problem.dtype))
    return {"y": through(problem.activation, y, error, problem.dtype)}


def _statistics_errors(problem: BatchNormProblem, given: Context) -> tuple[Any, Any, Any]:
    """Of the batch's mean, variance and inverse standard deviation."""
    x, count, dtype = given.x, problem.count, problem.dtype
    mean, variance = statistics(problem, x)
    of_mean = sum_error(count + 1, total(problem, abs(x)) / count, dtype)
    of_variance = sum_error(count + 4, variance, dtype) + of_mean**2
    # x - mean may be taken from a running mean, each rounding of which reaches the square.
    of_variance += 8 * roundoff(accumulator(dtype)) * abs(mean) * numpy.sqrt(variance)
    if Trait.ONE_PASS_VARIANCE in given.traits:
        of_variance += sum_error(count + 4, mean**2, dtype) + 2 * abs(mean) * of_mean
    largest = 1 / numpy.sqrt(numpy.maximum(variance - of_variance, 0) + problem.epsilon)
    inv_std = (variance + problem.epsilon) ** -0.5
    smallest = (variance + of_variance + problem.epsilon) ** -0.5  # decides where variance is 0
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


def batch_norm_training(problem: BatchNormProblem, given: Context) -> Errors:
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


def batch_norm_backward(problem: BatchNormProblem, given: Context) -> Errors:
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


def _lrn_relative_error(problem: LrnProblem) -> float:
    """The base is a sum of positive terms, and its power may be taken through exp and log."""
    count = problem.lrn.size ** len(problem.lrn.axes)
    return float(sum_error(count + 4, abs(problem.lrn.beta) + 2, problem.dtype)) + 16 * roundoff(
        accumulator(problem.dtype)
    )


def lrn(problem: LrnProblem, given: Context) -> Errors:
    return {"y": _lrn_relative_error(problem) * abs(given.oracle(problem)["y"])}


def lrn_backward(problem: LrnProblem, given: Context) -> Errors:
    direct, indirect = map(abs, backward_terms(problem.lrn, abs(given.x), abs(given.dy)))
    # The indirect part may be worked out from y, which is rounded to the operands' type.
    error = _lrn_relative_error(problem) * (direct + indirect)
    return {"dx": error + rounding(indirect, problem.dtype)}
