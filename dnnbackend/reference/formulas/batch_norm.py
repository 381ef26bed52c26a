"""Batch normalisation."""

from types import SimpleNamespace

import numpy

from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.reference.formulas.activation import apply
from dnnbackend.runtime.dtypes import Array


def over_batch(parameter: Array, data: Array) -> Array:
    """A per-channel or per-activation parameter, shaped to broadcast over the data."""
    return parameter.reshape(1, *parameter.shape, *[1] * (data.ndim - 1 - parameter.ndim))


def normalise(
    x: Array, scale: Array, offset: Array, mean: Array, variance: Array, epsilon: float
) -> Array:
    gain = scale / numpy.sqrt(variance + epsilon)
    return numpy.asarray((x - over_batch(mean, x)) * over_batch(gain, x) + over_batch(offset, x))


def inference(problem: BatchNormProblem, given: SimpleNamespace) -> dict[str, Array]:
    y = normalise(given.x, given.scale, given.offset, given.mean, given.variance, problem.epsilon)
    return {"y": apply(problem.activation, y if given.side_input is None else y + given.side_input)}
