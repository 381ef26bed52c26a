"""Batch normalisation."""

from types import SimpleNamespace

import numpy

from dnnbackend.ops.batch_norm import (
    BATCH_NORM_BACKWARD,
    BATCH_NORM_INFERENCE,
    BATCH_NORM_TRAINING,
    BatchNormProblem,
)
from dnnbackend.reference.formulas.activation import apply, slope
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array


def over_batch(parameter: Array, data: Array) -> Array:
    """A per-channel or per-activation parameter, shaped to broadcast over the data."""
    return parameter.reshape(1, *parameter.shape, *[1] * (data.ndim - 1 - parameter.ndim))


def normalise(
    x: Array, scale: Array, offset: Array, mean: Array, variance: Array, epsilon: float
) -> Array:
    gain = scale / numpy.sqrt(variance + epsilon)
    return numpy.asarray((x - over_batch(mean, x)) * over_batch(gain, x) + over_batch(offset, x))


def wider(values: Array) -> type:
    return numpy.longdouble if values.dtype == numpy.float64 else numpy.float64


def total(problem: BatchNormProblem, values: Array) -> Array:
    """Sums the elements that share each parameter, in a wider type since the sum is long."""
    axes = (0, *range(1 + problem.scale.rank, values.ndim))
    return numpy.asarray(values.sum(axes, dtype=wider(values)), values.dtype)


def statistics(problem: BatchNormProblem, x: Array) -> tuple[Array, Array]:
    """The batch's mean and biased variance."""
    mean = total(problem, x) / problem.count
    return mean, total(problem, (x - over_batch(mean, x)) ** 2) / problem.count


def _output(
    problem: BatchNormProblem, given: SimpleNamespace, mean: Array, variance: Array
) -> Array:
    y = normalise(given.x, given.scale, given.offset, mean, variance, problem.epsilon)
    return apply(problem.activation, y if given.side_input is None else y + given.side_input)


@register_formula(BATCH_NORM_INFERENCE)
def inference(problem: BatchNormProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"y": _output(problem, given, given.mean, given.variance)}


def running_statistics(
    problem: BatchNormProblem, factor: float, old: tuple[Array, Array], batch: tuple[Array, Array]
) -> dict[str, Array]:
    """`old` and `batch` are each a mean and a variance."""
    unbiased = batch[1] * (problem.count / max(problem.count - 1, 1))
    return {
        "mean": (1 - factor) * old[0] + factor * batch[0],
        "variance": (1 - factor) * old[1] + factor * unbiased,
    }


@register_formula(BATCH_NORM_TRAINING)
def training(problem: BatchNormProblem, given: SimpleNamespace) -> dict[str, Array]:
    if not problem.count:  # an empty batch has no statistics, and leaves the running ones alone
        zeros = numpy.zeros_like(given.scale)
        running = {name: getattr(given, name) for name in problem.updated}
        return {"y": given.x, "saved_mean": zeros, "saved_inv_std": zeros, **running}
    mean, variance = statistics(problem, given.x)
    results = {
        "y": _output(problem, given, mean, variance),
        "saved_mean": mean,
        "saved_inv_std": 1 / numpy.sqrt(variance + problem.epsilon),
    }
    if problem.updated:
        old = given.mean, given.variance
        results |= running_statistics(problem, given.factor, old, (mean, variance))
    return results


def backward_statistics(problem: BatchNormProblem, given: SimpleNamespace) -> tuple[Array, Array]:
    """The mean and inverse standard deviation that the forward pass used."""
    if given.saved_mean is not None:
        return given.saved_mean, given.saved_inv_std
    mean, variance = (
        (given.mean, given.variance) if problem.frozen else statistics(problem, given.x)
    )
    return mean, 1 / numpy.sqrt(variance + problem.epsilon)


@register_formula(BATCH_NORM_BACKWARD)
def backward(problem: BatchNormProblem, given: SimpleNamespace) -> dict[str, Array]:
    x, dz = given.x, given.dy
    mean, inv_std = (over_batch(each, x) for each in backward_statistics(problem, given))
    unit, scale = (x - mean) * inv_std, over_batch(given.scale, x)
    if problem.activation:
        z = unit * scale + over_batch(given.offset, x)
        dz = dz * slope(problem.activation, z if given.side_input is None else z + given.side_input)
    dscale, doffset = total(problem, dz * unit), total(problem, dz)
    through_statistics = (over_batch(doffset, x) + unit * over_batch(dscale, x)) / problem.count
    dx = scale * inv_std * (dz if problem.frozen else dz - through_statistics)
    results = {"dx": dx, "dscale": dscale, "doffset": doffset}
    return results if given.side_input is None else {**results, "dside": dz}
