"""MIOpen's batch normalisation, alone or fused with an activation."""

import math
from collections.abc import Iterator
from functools import partial

from dnnbackend.gpu.library import Owned
from dnnbackend.ops.batch_norm import NORM_OPERANDS, BatchNormProblem, parameter_shape
from dnnbackend.ops.problem import Feature
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.rocm.activation import Function, translate
from dnnbackend.rocm.api import ONE, ZERO, BatchNormMode
from dnnbackend.rocm.fusion_plan import FusionPlan
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import KERNEL_TYPES, describe
from dnnbackend.runtime.spec import Shape, TensorSpec

# Not channels-last, which depends on MIOpen's version and build, and which its fusion misreads.
# Not in place, because the kernels declare x and y `restrict`.
_HANDLES = frozenset({Feature.PER_ACTIVATION, Feature.ACTIVATION})


def _as_4d(shape: Shape) -> Shape:
    """Batch norm treats all positions alike, however they are arranged."""
    return (*shape[:2], math.prod(shape[2:-1]), math.prod(shape[2:][-1:]))


def describe_parameters(
    handle: Handle, scale: TensorSpec, data: TensorSpec
) -> tuple[BatchNormMode, Owned]:
    """The mode, and the one descriptor of scale, offset, mean and variance."""
    mode = BatchNormMode.SPATIAL if scale.size == data.shape[1] else BatchNormMode.PER_ACTIVATION
    return mode, describe(handle, _as_4d(parameter_shape(scale, data)), scale.dtype)


def _inference(handle: Handle, problem: BatchNormProblem) -> Launch:
    data = describe(handle, _as_4d(problem.x.shape), problem.dtype)
    mode, parameters = describe_parameters(handle, problem.scale, problem.x)

    def enqueue(call: Call) -> None:
        x, y = (data, call.x.pointer), (data, call.y.pointer)
        pointers = [getattr(call, name).pointer for name in NORM_OPERANDS]
        handle.miopen.miopenBatchNormalizationForwardInference(
            handle, mode, ONE, ZERO, *x, *y, parameters, *pointers, problem.epsilon
        )

    return handle.rehearsed(problem, enqueue)


def _fused_inference(handle: Handle, problem: BatchNormProblem, function: Function) -> Launch:
    data = describe(handle, _as_4d(problem.x.shape), problem.dtype)
    plan = FusionPlan(handle, data, data)
    plan.normalise(*describe_parameters(handle, problem.scale, problem.x), problem.epsilon)
    plan.activate(function)
    return plan.compile(problem)


def runners(handle: Handle, problem: BatchNormProblem) -> Iterator[Runner]:
    if problem.kind != "inference" or problem.dtype not in KERNEL_TYPES:
        return
    runner = partial(Runner, handles=_HANDLES, deterministic=True)
    if not problem.activation:
        yield runner("miopen", prepare=partial(_inference, handle, problem))
    elif function := translate(problem.activation, problem.dtype):
        prepare = partial(_fused_inference, handle, problem, function)
        yield runner("fusion_na", prepare=prepare, traits=function.traits)
