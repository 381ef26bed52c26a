"""The batch-norm problems that MIOpen accepts and then gets wrong."""

import math

from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.problem import Feature
from dnnbackend.runtime.dtypes import float16

# From this many positions on, the kernels that take statistics read vectors of four.
_LARGE_PLANE = 4096


def _vectors_cross_channels(problem: BatchNormProblem, plane: int) -> bool:
    """A vector that starts at the end of one channel's plane runs into the next channel's."""
    if problem.kind == "training":
        reads_vectors = plane >= _LARGE_PLANE
    else:
        reads_vectors = plane > 512 or (problem.dtype == float16 and 60 < plane < 200)
    return reads_vectors and plane % 4 != 0


def is_faulty(problem: BatchNormProblem) -> bool:
    backward, plane = problem.kind == "backward", math.prod(problem.x.shape[2:])
    if problem.kind == "inference":
        return False
    if Feature.PER_ACTIVATION in problem.features:
        # This fusion's kernel does not compile, and MIOpen prints the compiler's errors.
        return backward and bool(problem.activation)
    recomputes_wrongly = backward and problem.saved_mean is None and plane >= _LARGE_PLANE
    return recomputes_wrongly or _vectors_cross_channels(problem, plane)
