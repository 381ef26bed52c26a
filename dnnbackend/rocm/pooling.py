"""MIOpen's pooling."""

from collections.abc import Iterator
from functools import partial

from dnnbackend.gpu.library import Owned, c_ints
from dnnbackend.ops.pooling import PoolingMode, PoolingProblem, ResolvedPooling
from dnnbackend.ops.problem import Feature
from dnnbackend.planning.runner import Call, Launch, Runner, Trait
from dnnbackend.rocm import api
from dnnbackend.rocm.api import ONE, ZERO
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import KERNEL_TYPES, describe

# Not channels-last: MIOpen transposes through a workspace whose size it gets wrong.
_HANDLES = frozenset({Feature.PADDING, Feature.STRIDE})
# A kernel is unrolled over its window, and holds all that its strides pass over in registers.
_MAX_STEP = 256


def _describe_pooling(handle: Handle, pooling: ResolvedPooling) -> Owned:
    descriptor = handle.create("PoolingDescriptor")
    handle.miopen.miopenSetNdPoolingDescriptor(
        descriptor,
        api.PoolingMode[pooling.mode.name],
        len(pooling.window),
        c_ints(pooling.window),
        c_ints([before for before, _ in pooling.padding]),
        c_ints(pooling.stride),
    )
    return descriptor


def _forward(handle: Handle, problem: PoolingProblem) -> Launch:
    descriptor = _describe_pooling(handle, problem.pooling)
    x, y = (describe(handle, spec.shape, spec.dtype) for spec in (problem.x, problem.y))

    def enqueue(call: Call) -> None:
        handle.miopen.miopenPoolingForward(
            handle, descriptor, ONE, x, call.x.pointer, ZERO, y, call.y.pointer, False, None, 0
        )

    return handle.rehearsed(problem, enqueue)


def runners(handle: Handle, problem: PoolingProblem) -> Iterator[Runner]:
    pooling = problem.pooling
    if problem.kind != "forward" or problem.output_names != ("y",):
        return
    fits = problem.x.rank in (4, 5) and max(pooling.window + pooling.stride) <= _MAX_STEP
    if fits and problem.dtype in KERNEL_TYPES:
        yield Runner(
            "miopen",
            prepare=partial(_forward, handle, problem),
            handles=_HANDLES,
            deterministic=True,
            # The search for a maximum skips NaN, and starts from the lowest finite number.
            traits=[Trait.NON_FINITE] if pooling.mode == PoolingMode.MAX else [],
        )
