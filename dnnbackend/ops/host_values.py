"""Labels and lengths: integers that stay on the host, and may change at every launch."""

from typing import Any

import numpy

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.runtime.dtypes import Array


def as_host_integers(name: str, values: Any) -> Array:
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
    for at in numpy.flatnonzero((lengths < 0) | (lengths > limit)):
        raise InvalidArgumentError(
            f"{name}[{at}] is {lengths[at]}, outside 0 to {limit} ({limit_name})"
        )
    return lengths.astype(numpy.int32)
