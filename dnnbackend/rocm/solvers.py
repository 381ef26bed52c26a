"""Facts about MIOpen's convolution solvers, by id. The ids are the same in every release."""

from collections.abc import Iterator

from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.rocm import variables
from dnnbackend.rocm.api import ConvAlgorithm, ConvSolution
from dnnbackend.runtime.dtypes import int8

# MIOpen's last resort: a thread for each element, and no reuse of what it loads.
_NAIVE = {"forward": 85, "backward_data": 86, "backward_filter": 87}
_NAIVE_SWITCHES = {"forward": "FWD", "backward_data": "BWD", "backward_filter": "WRW"}
NAIVE = frozenset(_NAIVE.values())

# These keep partial sums of 16-bit data in 16 bits: where they split a sum among blocks, or always.
NARROW_SUMS = frozenset(
    {
        *(107, 108, 110),  # the assembly implicit GEMM for channels-last
        *(140, 141, 155, 156),  # Composable Kernel's gradients
        *(139, 180),  # Winograd Fury, and Rage which shares its code
    }
)

# The matrix-core solvers, by rank and kind. The immediate API has no estimate of their speed, so
# it lists them only where a database or its learned ranking names them.
_MATRIX_CORE = {
    (4, "forward"): (107, 137),
    (4, "backward_data"): (108, 155),
    (4, "backward_filter"): (110, 156),
    (5, "forward"): (138,),
    (5, "backward_data"): (141,),
    (5, "backward_filter"): (140,),
}
_HAVE_MATRIX_CORES = ("gfx908", "gfx90a", "gfx94", "gfx95")


def uses_matrix_cores(architecture: str) -> bool:
    is_on = not variables.is_off("MIOPEN_DEBUG_CONV_IMPLICIT_GEMM")
    return is_on and architecture.startswith(_HAVE_MATRIX_CORES)


def unlisted_candidates(problem: ConvolutionProblem, architecture: str) -> Iterator[ConvSolution]:
    """The solvers that may apply although MIOpen does not list them, unless the user disabled them.

    Querying a matrix-core solver's workspace size reveals whether it applies.
    """
    if uses_matrix_cores(architecture) and problem.dtype != int8:
        for solver in _MATRIX_CORE[problem.x.rank, problem.kind]:
            yield ConvSolution(solution_id=solver, algorithm=ConvAlgorithm.IMPLICIT_GEMM)
    switches = "CONV_DIRECT", f"CONV_DIRECT_NAIVE_CONV_{_NAIVE_SWITCHES[problem.kind]}"
    if not any(variables.is_off(f"MIOPEN_DEBUG_{name}") for name in (*switches, "HIP_KERNELS")):
        yield ConvSolution(solution_id=_NAIVE[problem.kind], algorithm=ConvAlgorithm.DIRECT)
