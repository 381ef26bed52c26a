"""MIOpen's local response normalisation."""

from collections.abc import Iterator
from functools import partial

from dnnbackend.ops.lrn import LrnMode, LrnProblem
from dnnbackend.planning.runner import Call, Launch, Runner, Trait
from dnnbackend.rocm import api
from dnnbackend.rocm.api import ONE, ZERO
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import as_4d, describe
from dnnbackend.runtime.dtypes import float32

# A kernel holds its window in registers, or a tile with the window's border in shared memory.
_MAX_SIZE = 32
# MIOpen refuses a bias that is 0 in float32.
_MIN_BIAS = 1e-30
# MIOpen keeps a running sum, adding one square and subtracting another, so rounding errors carry
# over to later windows. They stay small only if the bias dominates, as in AlexNet and GoogLeNet.
_MAX_WEIGHT = 1e-3
# The cross-channel backward pass has a running sum that no bias dominates. Short windows are worst.
_MAX_BACKWARD_ALPHA = 1e-4


def _scratch_bytes(problem: LrnProblem) -> int:
    """Backward first reruns the forward pass, which writes y and the bases of the powers."""
    return 2 * problem.x.nbytes if problem.kind == "backward" else 0


def _prepare(handle: Handle, problem: LrnProblem) -> Launch:
    miopen, lrn, descriptor = handle.miopen, problem.lrn, handle.create("LRNDescriptor")
    mode = api.LRNMode[lrn.mode.upper()]
    miopen.miopenSetLRNDescriptor(descriptor, mode, lrn.size, lrn.alpha, lrn.beta, lrn.bias)
    data = describe(handle, as_4d(problem.x.shape), problem.dtype)

    def normalise(x: int, y: int, bases: int) -> None:
        miopen.miopenLRNForward(handle, descriptor, ONE, data, x, ZERO, data, y, bool(bases), bases)

    def forward(call: Call) -> None:
        normalise(call.x.pointer, call.y.pointer, bases=0)

    def backward(call: Call) -> None:
        bases, y = call.scratch.pointer, call.scratch.pointer + problem.x.nbytes
        normalise(call.x.pointer, y, bases)
        inputs = data, y, data, call.dy.pointer, data, call.x.pointer
        miopen.miopenLRNBackward(
            handle, descriptor, ONE, *inputs, ZERO, data, call.dx.pointer, bases
        )

    enqueue = backward if problem.kind == "backward" else forward
    return handle.warmed_up(problem, enqueue, _scratch_bytes(problem))


def _is_accurate(problem: LrnProblem) -> bool:
    lrn = problem.lrn
    if problem.kind == "backward" and lrn.mode == LrnMode.CROSS_CHANNEL:
        # This kernel loads a whole window of channels before it checks how many there are.
        return 3 <= lrn.size <= problem.x.shape[1] and lrn.alpha <= _MAX_BACKWARD_ALPHA * lrn.bias
    return lrn.weight <= _MAX_WEIGHT * lrn.bias


def runners(handle: Handle, problem: LrnProblem) -> Iterator[Runner]:
    lrn = problem.lrn
    # No float16: MIOpen would sum the squares in that type.
    fits = problem.dtype == float32 and lrn.size <= _MAX_SIZE and lrn.bias >= _MIN_BIAS
    if fits and _is_accurate(problem):
        yield Runner(
            "miopen",
            prepare=partial(_prepare, handle, problem),
            scratch_bytes=_scratch_bytes(problem),
            deterministic=True,
            # The running sum also carries a NaN or an infinity into later windows.
            traits=[Trait.NON_FINITE],
        )
