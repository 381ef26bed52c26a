"""Counter-based random numbers, which are the same on every backend and keep no state."""

import numpy

from dnnbackend.runtime.dtypes import Array


def random_words(key: int, positions: Array) -> Array:
    """SplitMix64's output at these positions of the sequence that starts from `key`."""
    word = numpy.uint64
    z = word(key) + (positions.astype(word) + word(1)) * word(0x9E3779B97F4A7C15)
    z = (z ^ (z >> word(30))) * word(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> word(27))) * word(0x94D049BB133111EB)
    return numpy.asarray(z ^ (z >> word(31)))
