"""The batch-norm problems that MIOpen accepts and then gets wrong."""

import math

from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.features import Feature
from dnnbackend.runtime.dtypes import float16

# From this many positions on, the kernels that compute statistics read vectors of four.
_LARGE_PLANE = 4096


def _vectors_cross_channels(problem: BatchNormProblem, plane: int) -> bool:
    """A vector that starts at the end of one channel's plane runs into the next channel's."""
    if problem.kind == "training":
        reads_vectors = plane >= _LARGE_PLANE
    else:
        reads_vectors = plane > 512 or (problem.dtype == float16 and 60 < plane < 200)
    return reads_vectors and plane % 4 != 0


def _partial_sums_overflow(problem: BatchNormProblem, plane: int) -> bool:
    """The multi-kernel path keeps partial sums in the output, in each run of 1024 positions.

    A plane's last run may be too short to hold them, and float16 too narrow.
    """
    many_samples = problem.kind == "training" and problem.x.shape[0] > 768
    return problem.count >= 2**25 or (many_samples and plane > 1024)


def is_faulty(problem: BatchNormProblem) -> bool:
    backward, plane = problem.kind == "backward", math.prod(problem.x.shape[2:])
    if problem.kind == "inference":
        return False
    if Feature.PER_ACTIVATION in problem.features:
        # This fusion's kernel does not compile, and MIOpen prints the compiler's errors.
        return backward and bool(problem.activation)
    if backward and problem.activation and 512 < plane < 1024:
        return True  # the reduction assumes a power-of-2 block size, but it follows the plane's
    if backward and problem.saved_mean is None and plane >= _LARGE_PLANE:
        return True  # it recomputes the statistics wrongly
    return _vectors_cross_channels(problem, plane) or _partial_sums_overflow(problem, plane)
