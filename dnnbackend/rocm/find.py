"""MIOpen's Find, which times its solutions and records the winners for the immediate API."""

import ctypes
import logging

from dnnbackend.binding import Owned
from dnnbackend.errors import LibraryError, OutOfMemoryError, UnsupportedError
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.planning.runner import Call
from dnnbackend.rocm.api import ConvolutionFindMode, ProblemDirection, TensorArgumentId
from dnnbackend.rocm.convolution import describe_convolution, is_supported
from dnnbackend.rocm.convolution_faults import is_safe_to_find
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import describe

log = logging.getLogger("dnnbackend")

# MIOpen's direction for each kind, and the operands in the roles of x, w and y.
_DIRECTIONS = {
    "forward": (ProblemDirection.FORWARD, ("x", "w", "y")),
    "backward_data": (ProblemDirection.BACKWARD, ("dx", "w", "dy")),
    "backward_filter": (ProblemDirection.BACKWARD_WEIGHTS, ("x", "dw", "dy")),
}
_UNLIMITED = 2**63 - 1


def is_searchable(problem: ConvolutionProblem) -> bool:
    return is_supported(problem) and is_safe_to_find(problem)


def search(
    handle: Handle, problem: ConvolutionProblem, call: Call, exhaustive: bool, limit: int | None
) -> None:
    """Runs Find. A failure is only logged, since the other solutions remain available."""
    # With its own handle, Find blocks no other thread, and the losers' kernels are freed after it.
    find = _Find(handle.renewed(), problem, call, exhaustive)
    call.stream.synchronize()  # Find works on another stream
    try:
        find.run_within(_UNLIMITED if limit is None else min(limit, _UNLIMITED))
    except (UnsupportedError, LibraryError) as error:
        log.warning("MIOpen's Find failed for %s: %s", problem, error)
    finally:
        handle.device.default_stream.synchronize()


class _Find:
    def __init__(
        self, handle: Handle, problem: ConvolutionProblem, call: Call, exhaustive: bool
    ) -> None:
        self._handle, miopen = handle, handle.miopen
        direction, names = _DIRECTIONS[problem.kind]
        conv = describe_convolution(handle, problem)
        if exhaustive:  # the other modes stop at a record in the database
            miopen.miopenSetConvolutionFindMode(conv, ConvolutionFindMode.NORMAL)
        self._problem = Owned(
            "miopenProblem",
            lambda new: miopen.miopenCreateConvProblem(new, conv, direction),
            miopen.miopenDestroyProblem,
        )
        self._options = handle.create("FindOptions")
        miopen.miopenSetFindOptionTuning(self._options, exhaustive)
        for role, name in zip(TensorArgumentId, names, strict=True):
            spec, pointer = problem.operands[name], getattr(call, name).pointer
            tensor = describe(handle, spec.shape, spec.dtype, problem.layout)
            miopen.miopenSetProblemTensorDescriptor(self._problem, role, tensor)  # it is copied
            miopen.miopenSetFindOptionPreallocatedTensor(self._options, role, pointer)

    def run_within(self, limit: int) -> None:
        """Retries without a workspace if that cannot be allocated, which precedes any kernel."""
        try:
            self._run(limit)
        except OutOfMemoryError:
            self._run(0)

    def _run(self, workspace_limit: int) -> None:
        handle, miopen = self._handle, self._handle.miopen
        winner, count = ctypes.c_void_p(), ctypes.c_size_t()
        miopen.miopenSetFindOptionWorkspaceLimit(self._options, workspace_limit)
        try:
            with handle.planning():
                miopen.miopenFindSolutions(handle, self._problem, self._options, winner, count, 1)
        finally:
            if winner:
                miopen.miopenDestroySolution(winner)
