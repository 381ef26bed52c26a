"""Labels and lengths: integers that stay on the host, and may change at every launch."""

from typing import Any

import numpy

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.runtime.dtypes import Array

MAX_LENGTH = 2**31 - 1  # lengths and labels reach the kernels as int32
_MAX_SAMPLES = 2**28
_LONGEST_RANGE = 2**24  # converting a range is slow: NumPy makes a Python int of each entry


def check_sequences(name: str, shape: tuple[int, ...]) -> None:
    """For an operand of shape `(T, N, ...)`, with a length on the host for each sample."""
    if shape[0] > MAX_LENGTH or shape[1] > _MAX_SAMPLES:
        raise InvalidArgumentError(
            f"{name} is {shape}, but may have at most {MAX_LENGTH:,} steps and "
            f"{_MAX_SAMPLES:,} samples"
        )


def as_host_integers(name: str, values: Any) -> Array:
    if isinstance(values, range) and values[_LONGEST_RANGE:]:
        raise InvalidArgumentError(f"{name} has more than {_LONGEST_RANGE:,} entries")
    try:
        array = numpy.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"{name} must be an array of host integers: {error}") from None
    if array.size and array.dtype.kind not in "iu":
        raise InvalidArgumentError(f"{name} must be host integers, not {array.dtype}")
    return array


def as_lengths(name: str, values: Any, batch: int, limit: int, limit_name: str) -> Array:
    """A private int32 copy, with one length for each sample."""
    lengths = as_host_integers(name, values)
    if lengths.shape != (batch,):
        raise InvalidArgumentError(f"{name} must have shape ({batch},), not {lengths.shape}")
    invalid = (lengths < 0) | (lengths > limit)
    if invalid.any():
        at = invalid.argmax()
        raise InvalidArgumentError(
            f"{name}[{at}] is {lengths[at]}, outside 0 to {limit} ({limit_name})"
        )
    return lengths.astype(numpy.int32)
