"""Convolution through MIOpen's immediate API, with a runner for each solution."""

import ctypes
from collections.abc import Iterator
from functools import partial

from dnnbackend.errors import UnsupportedError
from dnnbackend.gpu.arguments import c_ints, queried_size
from dnnbackend.gpu.library import Owned
from dnnbackend.ops.convolution import ConvolutionBase, ConvolutionProblem
from dnnbackend.ops.problem import INDEX_LIMIT, Feature
from dnnbackend.ops.window import padded_sizes
from dnnbackend.planning.runner import Call, Launch, Runner, Trait
from dnnbackend.rocm import find_db
from dnnbackend.rocm.api import ConvAlgorithm, ConvolutionAttrib, ConvolutionMode, ConvSolution
from dnnbackend.rocm.convolution_faults import is_sound
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import DATA_TYPES, describe

GEOMETRY = frozenset({Feature.PADDING, Feature.STRIDE, Feature.DILATION})
_HANDLES = GEOMETRY | {Feature.GROUPS, Feature.CHANNELS_LAST, Feature.INTEGER}

# MIOpen's name for each kind, and the order in which it takes the operands.
_DIRECTIONS = {
    "forward": ("Forward", ("w", "x", "y")),
    "backward_data": ("BackwardData", ("dy", "w", "dx")),
    "backward_filter": ("BackwardWeights", ("dy", "x", "dw")),
}
_MAX_SOLUTIONS = 256  # more than MIOpen has solvers
_TRAITS = {ConvAlgorithm.WINOGRAD: [Trait.WINOGRAD], ConvAlgorithm.FFT: [Trait.FFT]}
# The other families may use atomics, unless the descriptor forbids it.
_ALWAYS_DETERMINISTIC = (ConvAlgorithm.DIRECT, ConvAlgorithm.FFT)


def _padded(problem: ConvolutionBase) -> tuple[int, ...]:
    return padded_sizes(problem.x.shape[2:], problem.conv.padding)


def is_describable(problem: ConvolutionBase) -> bool:
    """Whether MIOpen has the rank and type, and can count the positions of the padded input."""
    known = problem.x.rank in (4, 5) and problem.dtype in DATA_TYPES
    return known and max(_padded(problem)) < INDEX_LIMIT // 2


def is_taken(problem: ConvolutionProblem) -> bool:
    """Whether MIOpen takes the problem as it is, without a lowering."""
    return problem.features <= _HANDLES and is_describable(problem)


def describe_convolution(handle: Handle, problem: ConvolutionBase) -> Owned:
    conv, miopen, padded = problem.conv, handle.miopen, _padded(problem)
    descriptor = handle.create("ConvolutionDescriptor")
    miopen.miopenInitConvolutionNdDescriptor(
        descriptor,
        len(padded),
        c_ints([before for before, _ in conv.padding]),
        # A step beyond the padded input is never taken, so its size must not overflow anything.
        c_ints(list(map(min, conv.stride, padded))),
        c_ints(list(map(min, conv.dilation, padded))),
        ConvolutionMode.CONVOLUTION,
    )
    miopen.miopenSetConvolutionGroupCount(descriptor, conv.groups)
    miopen.miopenSetConvolutionAttribute(
        descriptor, ConvolutionAttrib.DETERMINISTIC, handle.deterministic
    )
    # By default, gfx90a runs float16 backward passes with bfloat16's precision.
    miopen.miopenSetConvolutionAttribute(descriptor, ConvolutionAttrib.FP16_ALT_IMPL, 0)
    return descriptor


class _Immediate:
    """One problem's descriptors, and the functions of its direction."""

    def __init__(self, handle: Handle, problem: ConvolutionProblem) -> None:
        direction, self._names = _DIRECTIONS[problem.kind]
        specs = [problem.operands[name] for name in self._names]
        first, second, result = (describe(handle, s.shape, s.dtype, problem.layout) for s in specs)
        self._handle, self._problem = handle, problem
        self._descriptors = first, second, describe_convolution(handle, problem), result
        self._prefix = f"miopenConvolution{direction}"

    def _ask(self, function: str, *arguments: object) -> None:
        handle = self._handle
        with handle.planning():
            getattr(handle.miopen, self._prefix + function)(handle, *self._descriptors, *arguments)

    def listed(self) -> list[ConvSolution]:
        """Best first, by MIOpen's databases or else by its estimate."""
        found, count = (ConvSolution * _MAX_SOLUTIONS)(), ctypes.c_size_t()
        self._ask("GetSolution", len(found), count, found)
        return found[: count.value]

    def workspace_bytes(self, solution_id: int) -> int:
        """Computed afresh: the size in a solution may come from an outdated database."""
        return queried_size(self._ask, "GetSolutionWorkspaceSize", solution_id)

    def compile(self, solution: ConvSolution, workspace_bytes: int) -> Launch:
        solution_id = solution.solution_id
        self._ask("CompileSolution", solution_id)
        handle, names = self._handle, self._names
        first, second, conv, result = self._descriptors
        run = getattr(handle.miopen, self._prefix + "Immediate")

        def enqueue(call: Call) -> None:
            a, b, c = [getattr(call, name).pointer for name in names]
            workspace = call.scratch.pointer if workspace_bytes else None, workspace_bytes
            run(handle, first, a, second, b, conv, result, c, *workspace, solution_id)

        if solution.algorithm == ConvAlgorithm.DIRECT:
            return handle.launch(enqueue)
        # CompileSolution leaves out helper kernels, such as im2col.
        return handle.rehearsed(self._problem, enqueue, workspace_bytes)


def runners(handle: Handle, problem: ConvolutionProblem) -> Iterator[Runner]:
    if not is_taken(problem):
        return
    immediate = _Immediate(handle, problem)
    for solution in find_db.solutions(immediate.listed):
        if not is_sound(problem, solution):
            continue
        algorithm = ConvAlgorithm(solution.algorithm)
        try:
            workspace_bytes = immediate.workspace_bytes(solution.solution_id)
        except UnsupportedError:
            continue
        yield Runner(
            f"{algorithm.name.lower()}_{solution.solution_id}",
            prepare=partial(immediate.compile, solution, workspace_bytes),
            scratch_bytes=workspace_bytes,
            handles=_HANDLES,
            deterministic=handle.deterministic or algorithm in _ALWAYS_DETERMINISTIC,
            traits=_TRAITS.get(algorithm, ()),
        )
