"""Convolution through MIOpen's immediate API, with a runner for each solution."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from functools import partial

from dnnbackend.binding import Owned
from dnnbackend.errors import LibraryError, UnsupportedError
from dnnbackend.gpu.arguments import c_ints, queried_size
from dnnbackend.gpu.cross_check import cross_checked
from dnnbackend.ops.convolution import ConvolutionBase, ConvolutionProblem
from dnnbackend.ops.features import Feature
from dnnbackend.ops.problem import INDEX_LIMIT
from dnnbackend.ops.window import padded_sizes
from dnnbackend.planning.runner import Call, Launch, Runner, Trait
from dnnbackend.rocm import api, find_db, messages, solvers, variables
from dnnbackend.rocm.api import ConvAlgorithm, ConvolutionAttrib, ConvolutionMode, ConvSolution
from dnnbackend.rocm.convolution_faults import is_correct
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import DATA_TYPES, describe
from dnnbackend.runtime.dtypes import HALVES, float16, float32
from dnnbackend.support import DnnSupport

GEOMETRY = frozenset({Feature.PADDING, Feature.STRIDE, Feature.DILATION})
_HANDLES = GEOMETRY | {Feature.GROUPS, Feature.CHANNELS_LAST, Feature.INTEGER}

# MIOpen's name for each kind, and the order in which it takes the operands.
_DIRECTIONS = {
    "forward": ("Forward", ("w", "x", "y")),
    "backward_data": ("BackwardData", ("dy", "w", "dx")),
    "backward_filter": ("BackwardWeights", ("dy", "x", "dw")),
}
_MAX_PADDED = INDEX_LIMIT // 2
_MAX_SOLUTIONS = 256  # more than MIOpen has solvers
_TRAITS = {ConvAlgorithm.WINOGRAD: [Trait.WINOGRAD], ConvAlgorithm.FFT: [Trait.FFT]}
# The other families may use atomics, unless the descriptor forbids it.
_ALWAYS_DETERMINISTIC = (ConvAlgorithm.DIRECT, ConvAlgorithm.FFT)
_ALTERNATIVE_FLOAT16 = "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"
_LARGE_FLOPS = 10**8
_NAIVE_WARNING = (
    "a large convolution runs on MIOpen's naive kernel, which can be a hundred times slower than a "
    "tuned one; plan.explain() says why"
)


def _padded(problem: ConvolutionBase) -> tuple[int, ...]:
    return padded_sizes(problem.x.shape[2:], problem.conv.padding)


def is_describable(problem: ConvolutionBase) -> bool:
    """Whether MIOpen supports the rank and type, and can index the padded input."""
    known = problem.x.rank in (4, 5) and problem.dtype in DATA_TYPES
    return known and max(_padded(problem)) < _MAX_PADDED


def is_supported(problem: ConvolutionProblem) -> bool:
    """Whether MIOpen supports the problem directly, without a lowering."""
    return problem.features <= _HANDLES and is_describable(problem)


def refuse_if_rounded(handle: Handle, problem: ConvolutionBase) -> None:
    """Refuses float16 if a variable overrides our attribute and forces gfx90a's imprecise mode."""
    is_affected = problem.dtype == float16 and handle.device.architecture.startswith("gfx90a")
    if is_affected and variables.is_on(_ALTERNATIVE_FLOAT16):
        raise UnsupportedError(f"{_ALTERNATIVE_FLOAT16} rounds float16 to bfloat16's precision")


def tf32_traits(handle: Handle, problem: ConvolutionBase) -> list[Trait]:
    """Where TF32 is allowed, every solver gets the trait: MIOpen does not say which use it."""
    is_allowed = handle.allow_tf32 or variables.forces_tf32()
    return [Trait.TF32] if problem.dtype == float32 and is_allowed and handle.has_tf32 else []


def describe_convolution(handle: Handle, problem: ConvolutionBase) -> Owned:
    conv, miopen, padded = problem.conv, handle.miopen, _padded(problem)
    descriptor = handle.create("ConvolutionDescriptor")
    miopen.miopenInitConvolutionNdDescriptor(
        descriptor,
        len(padded),
        c_ints([before for before, _ in conv.padding]),
        # A step beyond the padded input is never taken, so clamp it to avoid overflow.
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
    if handle.has_tf32:
        math_type = api.MATH_ALLOWS_TF32 if handle.allow_tf32 else api.MATH_IS_STRICT
        miopen.miopenSetConvolutionAttribute(descriptor, api.MATH_TYPE_ATTRIBUTE, math_type)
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

    def _query(self, function: str, *arguments: object, capture_stderr: bool = False) -> None:
        handle = self._handle
        c_function = getattr(handle.miopen, self._prefix + function)
        query = partial(c_function, handle, *self._descriptors, *arguments)
        with handle.on(handle.device.default_stream):
            if capture_stderr:
                messages.with_error_reason(query)
            else:
                query()

    def listed(self, capture_stderr: bool) -> list[ConvSolution]:
        """The solutions that MIOpen lists, best first by its databases or else by its estimate."""
        found, count = (ConvSolution * _MAX_SOLUTIONS)(), ctypes.c_size_t()
        self._query("GetSolution", len(found), count, found, capture_stderr=capture_stderr)
        return found[: count.value]

    def workspace_bytes(self, solution_id: int, is_listed: bool) -> int | None:
        """Queries the size, as a listed one may be outdated. None if the solver does not apply."""
        ask = partial(self._query, "GetSolutionWorkspaceSize", capture_stderr=not is_listed)
        try:
            return queried_size(ask, solution_id)
        except LibraryError:
            return None

    def compile(self, solution: ConvSolution, workspace_bytes: int) -> Launch:
        solution_id = solution.solution_id
        with self._handle.planning():
            self._query("CompileSolution", solution_id)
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
        uses_rocblas = solution.algorithm in (ConvAlgorithm.GEMM, ConvAlgorithm.WINOGRAD)
        return handle.warmed_up(self._problem, enqueue, workspace_bytes, uses_rocblas)


def _runner(
    handle: Handle,
    problem: ConvolutionProblem,
    solution: ConvSolution,
    prepare: Callable[[], Launch],
    scratch_bytes: int,
) -> Runner:
    algorithm, solver = ConvAlgorithm(solution.algorithm), solution.solution_id
    traits = [*_TRAITS.get(algorithm, ()), *tf32_traits(handle, problem)]
    if solver in solvers.NARROW_SUMS and problem.dtype in HALVES:
        traits.append(Trait.NARROW_SUMS)
    is_naive = solver in solvers.NAIVE
    return Runner(
        f"{algorithm.name.lower()}_{solver}",
        prepare=prepare,
        scratch_bytes=scratch_bytes,
        handles=_HANDLES,
        deterministic=handle.is_repeatable or algorithm in _ALWAYS_DETERMINISTIC,
        traits=traits,
        last_resort=is_naive,
        warning=_NAIVE_WARNING if is_naive and problem.flops >= _LARGE_FLOPS else None,
    )


def runners(handle: Handle, problem: ConvolutionProblem, support: DnnSupport) -> Iterator[Runner]:
    """The solutions that MIOpen lists, then those that it accepts when asked by id."""
    if max(_padded(problem)) >= _MAX_PADDED:
        raise UnsupportedError(f"MIOpen counts fewer than {_MAX_PADDED:,} positions along an axis")
    if not is_supported(problem):
        return
    refuse_if_rounded(handle, problem)
    immediate, seen = _Immediate(handle, problem), set()
    listed = ((each, True) for each in find_db.solutions(immediate.listed))
    others = (
        (each, False) for each in solvers.unlisted_candidates(problem, handle.device.architecture)
    )
    for solution, is_listed in itertools.chain(listed, others):
        if solution.solution_id in seen or not is_correct(problem, solution):
            continue
        seen.add(solution.solution_id)
        if (nbytes := immediate.workspace_bytes(solution.solution_id, is_listed)) is None:
            continue
        prepare = partial(immediate.compile, solution, nbytes)
        runner = _runner(handle, problem, solution, prepare, nbytes)
        # If there is no memory for the cross-check, only the naive solver is used unchecked.
        is_optional = solution.solution_id not in solvers.NAIVE
        yield runner if is_listed else cross_checked(support, problem, runner, is_optional)
