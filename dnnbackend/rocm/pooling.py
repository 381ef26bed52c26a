"""MIOpen's pooling."""

from collections.abc import Iterator
from functools import partial

from dnnbackend.binding import Owned
from dnnbackend.gpu.arguments import c_window
from dnnbackend.ops.features import Feature
from dnnbackend.ops.pooling import PoolingMode, PoolingProblem, ResolvedPooling
from dnnbackend.planning.runner import Call, Launch, Runner, Trait
from dnnbackend.rocm import api
from dnnbackend.rocm.api import ONE, ZERO
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import KERNEL_TYPES, describe
from dnnbackend.runtime.dtypes import float16

# No channels-last: MIOpen transposes through a workspace whose size it gets wrong.
_HANDLES = frozenset({Feature.PADDING, Feature.STRIDE, Feature.INDICES})
# A kernel is unrolled over its window, and keeps in registers all the input that its strides span.
_MAX_STEP = 256
_NO_INDICES = False, None, 0  # whether to save indices, their address and their size


def describe_pooling(handle: Handle, pooling: ResolvedPooling) -> Owned:
    descriptor = handle.create("PoolingDescriptor")
    handle.miopen.miopenSetNdPoolingDescriptor(
        descriptor,
        api.PoolingMode[pooling.mode.name],
        *c_window(pooling),
    )
    # With these two settings, MIOpen's workspace is exactly our `indices`.
    handle.miopen.miopenSetPoolingIndexType(descriptor, api.IndexType.UINT32)
    handle.miopen.miopenSetPoolingWorkSpaceIndexMode(
        descriptor, api.PoolingWorkspaceIndexMode.IMAGE
    )
    return descriptor


def _prepare(handle: Handle, problem: PoolingProblem) -> Launch:
    miopen, descriptor = handle.miopen, describe_pooling(handle, problem.pooling)
    x, y = (describe(handle, spec.shape, spec.dtype) for spec in (problem.x, problem.y))

    def forward(call: Call) -> None:
        saved = (
            (True, call.indices.pointer, call.indices.nbytes) if problem.indices else _NO_INDICES
        )
        miopen.miopenPoolingForward(
            handle, descriptor, ONE, x, call.x.pointer, ZERO, y, call.y.pointer, *saved
        )

    def backward(call: Call) -> None:
        inputs = y, call.y.pointer, y, call.dy.pointer, x, call.x.pointer
        indices = call.indices.pointer if problem.indices else None
        miopen.miopenPoolingBackward(
            handle, descriptor, ONE, *inputs, ZERO, x, call.dx.pointer, indices
        )

    return handle.warmed_up(problem, backward if problem.kind == "backward" else forward)


def _sums_in_float16(problem: PoolingProblem) -> bool:
    """The gradients of windows that share a maximum are added in the data's type."""
    pooling = problem.pooling
    overlap = any(size > step for size, step in zip(pooling.window, pooling.stride, strict=True))
    is_max_backward = pooling.mode == PoolingMode.MAX and problem.kind == "backward"
    return is_max_backward and overlap and problem.dtype == float16


def runners(handle: Handle, problem: PoolingProblem) -> Iterator[Runner]:
    pooling = problem.pooling
    if problem.lacks_indices or problem.dtype not in KERNEL_TYPES or _sums_in_float16(problem):
        return
    if problem.x.rank in (4, 5) and max(pooling.window + pooling.stride) <= _MAX_STEP:
        # The search for a maximum skips NaN, and starts from the lowest finite number and index 0.
        searches = pooling.mode == PoolingMode.MAX and problem.kind != "backward"
        yield Runner(
            "miopen",
            prepare=partial(_prepare, handle, problem),
            handles=_HANDLES,
            deterministic=True,
            traits=[Trait.NON_FINITE] if searches else [],
        )
