"""Pooling through the legacy API."""

from collections.abc import Iterator
from functools import partial

from dnnbackend.cuda import enums, legacy
from dnnbackend.cuda.handle import Handle
from dnnbackend.gpu.arguments import c_window
from dnnbackend.ops.features import Feature
from dnnbackend.ops.pooling import PoolingMode, PoolingProblem
from dnnbackend.planning.runner import Call, Launch, Runner, Trait

_HANDLES = frozenset({Feature.PADDING, Feature.STRIDE, Feature.CHANNELS_LAST})
_MODES = {
    PoolingMode.MAX: enums.PoolingMode.MAX_DETERMINISTIC,
    PoolingMode.AVERAGE: enums.PoolingMode.AVERAGE_COUNT_EXCLUDE_PADDING,
    PoolingMode.AVERAGE_INCLUSIVE: enums.PoolingMode.AVERAGE_COUNT_INCLUDE_PADDING,
}


def _prepare(handle: Handle, problem: PoolingProblem) -> Launch:
    cudnn, pooling = handle.cudnn, problem.pooling
    with handle.planning():
        cudnn.cudnnSetPoolingNdDescriptor(
            window := legacy.descriptor(cudnn, "Pooling"),
            _MODES[pooling.mode],
            enums.NanPropagation.PROPAGATE_NAN,
            *c_window(pooling),
        )
        x, y = legacy.tensor(cudnn, problem, "x"), legacy.tensor(cudnn, problem, "y")
    one, zero = legacy.overwriting(problem.dtype)

    def forward(call: Call) -> None:
        operands = one, x, call.x.pointer, zero, y, call.y.pointer
        handle.enqueue(call.stream, cudnn.cudnnPoolingForward, window, *operands)

    def backward(call: Call) -> None:
        inputs = y, call.y.pointer, y, call.dy.pointer, x, call.x.pointer
        operands = one, *inputs, zero, x, call.dx.pointer
        handle.enqueue(call.stream, cudnn.cudnnPoolingBackward, window, *operands)

    return backward if problem.kind == "backward" else forward


def runners(handle: Handle, problem: PoolingProblem) -> Iterator[Runner]:
    if problem.x.rank > 3 and problem.features <= _HANDLES:
        prepare = partial(_prepare, handle, problem)
        # A window that is all -inf gives the lowest finite number.
        traits = [Trait.NON_FINITE] if problem.pooling.mode == PoolingMode.MAX else []
        yield Runner(
            "cudnn",
            prepare=prepare,
            handles=_HANDLES,
            deterministic=True,
            traits=traits,
            last_resort=problem.lacks_indices,  # recomputing the indices is faster
        )
