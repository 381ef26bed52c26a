"""Pooling through the legacy API."""

from collections.abc import Iterator
from functools import partial

from dnnbackend.cuda import enums, legacy
from dnnbackend.cuda.handle import Handle
from dnnbackend.gpu.library import c_ints
from dnnbackend.ops.pooling import PoolingMode, PoolingProblem
from dnnbackend.ops.problem import Feature
from dnnbackend.planning.runner import Call, Launch, Runner, Trait

_HANDLES = frozenset({Feature.PADDING, Feature.STRIDE, Feature.CHANNELS_LAST})
_MODES = {
    PoolingMode.MAX: enums.PoolingMode.MAX,
    PoolingMode.AVERAGE: enums.PoolingMode.AVERAGE_COUNT_EXCLUDE_PADDING,
    PoolingMode.AVERAGE_INCLUSIVE: enums.PoolingMode.AVERAGE_COUNT_INCLUDE_PADDING,
}


def _forward(handle: Handle, problem: PoolingProblem) -> Launch:
    cudnn, pooling = handle.cudnn, problem.pooling
    with handle.planning():
        cudnn.cudnnSetPoolingNdDescriptor(
            window := legacy.descriptor(cudnn, "Pooling"),
            _MODES[pooling.mode],
            enums.NanPropagation.PROPAGATE_NAN,
            len(pooling.window),
            c_ints(pooling.window),
            c_ints([before for before, _ in pooling.padding]),
            c_ints(pooling.stride),
        )
        x, y = legacy.tensor(cudnn, problem, "x"), legacy.tensor(cudnn, problem, "y")
    function, (one, zero) = cudnn.cudnnPoolingForward, legacy.overwriting(problem.dtype)

    def launch(call: Call) -> None:
        handle.enqueue(
            call.stream, function, window, one, x, call.x.pointer, zero, y, call.y.pointer
        )

    return launch


def beats_our_kernel(problem: PoolingProblem) -> bool:
    """Channels-first averages are a quarter faster. Maxima tie, and channels-last is far slower."""
    return problem.pooling.mode != PoolingMode.MAX and Feature.CHANNELS_LAST not in problem.features


def runners(handle: Handle, problem: PoolingProblem) -> Iterator[Runner]:
    plain = problem.kind == "forward" and problem.output_names == ("y",)
    if plain and problem.x.rank > 3 and problem.features <= _HANDLES:
        prepare = partial(_forward, handle, problem)
        # A window that is all -inf gives the lowest finite number.
        traits = [Trait.NON_FINITE] if problem.pooling.mode == PoolingMode.MAX else []
        yield Runner("cudnn", prepare=prepare, handles=_HANDLES, deterministic=True, traits=traits)
