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
# Its sums slide: each adds a square and takes one away, so rounding errors outlive their window.
# They stay small only where the bias outweighs the sum, as it does in AlexNet and GoogLeNet.
_MAX_WEIGHT = 1e-3
# Across channels, backward slides a sum that no bias outweighs, least of all in a short window.
_MAX_BACKWARD_ALPHA = 1e-4


def _scratch_bytes(problem: LrnProblem) -> int:
    """Backward needs the bases that a forward pass saves, and that pass needs room for its y."""
    return 2 * problem.x.nbytes if problem.kind == "backward" else 0


def _prepare(handle: Handle, problem: LrnProblem) -> Launch:
    miopen, lrn, descriptor = handle.miopen, problem.lrn, handle.create("LRNDescriptor")
    mode = api.LRNMode[lrn.mode.upper()]
    miopen.miopenSetLRNDescriptor(descriptor, mode, lrn.size, lrn.alpha, lrn.beta, lrn.bias)
    data = describe(handle, as_4d(problem.x.shape), problem.dtype)

    def normalise(x: int, y: int, bases: int) -> None:
        miopen.miopenLRNForward(handle, descriptor, ONE, data, x, ZERO, data, y, bool(bases), bases)

    def forward(call: Call) -> None:
        normalise(call.x.pointer, call.y.pointer, 0)

    def backward(call: Call) -> None:
        bases, y = call.scratch.pointer, call.scratch.pointer + problem.x.nbytes
        normalise(call.x.pointer, y, bases)
        inputs = data, y, data, call.dy.pointer, data, call.x.pointer
        miopen.miopenLRNBackward(
            handle, descriptor, ONE, *inputs, ZERO, data, call.dx.pointer, bases
        )

    enqueue = backward if problem.kind == "backward" else forward
    return handle.rehearsed(problem, enqueue, _scratch_bytes(problem))


def _is_right(problem: LrnProblem) -> bool:
    lrn = problem.lrn
    if problem.kind == "backward" and lrn.mode == LrnMode.CROSS_CHANNEL:
        # This kernel loads a whole window of channels before it looks how many there are.
        return 3 <= lrn.size <= problem.x.shape[1] and lrn.alpha <= _MAX_BACKWARD_ALPHA * lrn.bias
    return lrn.weight <= _MAX_WEIGHT * lrn.bias


def runners(handle: Handle, problem: LrnProblem) -> Iterator[Runner]:
    lrn = problem.lrn
    # Not float16, in which it would sum the squares.
    fits = problem.dtype == float32 and lrn.size <= _MAX_SIZE and lrn.bias >= _MIN_BIAS
    if fits and _is_right(problem):
        yield Runner(
            "miopen",
            prepare=partial(_prepare, handle, problem),
            scratch_bytes=_scratch_bytes(problem),
            deterministic=True,
            # A NaN or an infinity outlives its window too.
            traits=[Trait.NON_FINITE],
        )
