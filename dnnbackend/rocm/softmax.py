"""MIOpen's softmax."""

from collections.abc import Iterator
from functools import partial

from dnnbackend.driver.softmax import as_channels
from dnnbackend.ops.features import Feature
from dnnbackend.ops.softmax import LOG_SOFTMAX, SoftmaxProblem
from dnnbackend.planning.runner import Call, Launch, Runner, Trait
from dnnbackend.rocm.api import ONE, ZERO, SoftmaxAlgorithm, SoftmaxMode
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import describe
from dnnbackend.runtime.dtypes import float32

_HANDLES = frozenset({LOG_SOFTMAX, Feature.CHANNELS_LAST, Feature.IN_PLACE})
# A row of this length gets a whole block, and at most this many blocks take the rows in turn.
_LONG_ROW, _MAX_BLOCKS = 256, 20_480


def _prepare(handle: Handle, problem: SoftmaxProblem) -> Launch:
    miopen, data = handle.miopen, describe(handle, as_channels(problem), problem.dtype)
    algorithm = SoftmaxAlgorithm.LOG if problem.log else SoftmaxAlgorithm.ACCURATE
    # The instance mode has kernels of its own, in which wavefronts race for a row's maximum.
    settings = algorithm, SoftmaxMode.CHANNEL

    def forward(call: Call) -> None:
        x, y = call.x.pointer, call.y.pointer
        miopen.miopenSoftmaxForward_V2(handle, ONE, data, x, ZERO, data, y, *settings)

    def backward(call: Call) -> None:
        inputs = data, call.y.pointer, data, call.dy.pointer
        miopen.miopenSoftmaxBackward_V2(
            handle, ONE, *inputs, ZERO, data, call.dx.pointer, *settings
        )

    return handle.warmed_up(problem, backward if problem.kind == "backward" else forward)


def _is_faulty(problem: SoftmaxProblem) -> bool:
    size, (batch, length, _, _) = problem.y.size, as_channels(problem)
    # A block that goes on to another row overwrites the last one's sum, without a barrier.
    races = length >= _LONG_ROW and size // length > _MAX_BLOCKS
    # Indices are 24-bit products, and idle threads compute ones of up to twice the size.
    return races or max(batch + _LONG_ROW, length) >= 2**23 or size >= 2**30


def runners(handle: Handle, problem: SoftmaxProblem) -> Iterator[Runner]:
    # No float16: MIOpen would compute in that type.
    if problem.dtype == float32 and not _is_faulty(problem):
        loses_nan = problem.log and problem.kind == "forward"
        yield Runner(
            "miopen",
            prepare=partial(_prepare, handle, problem),
            handles=_HANDLES,
            deterministic=True,
            traits=[Trait.NON_FINITE] if loses_nan else [],
        )
