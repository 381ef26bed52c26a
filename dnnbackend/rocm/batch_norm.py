"""MIOpen's batch normalisation, alone or fused with an activation."""

from collections.abc import Iterator
from functools import partial

from dnnbackend.binding import Owned
from dnnbackend.gpu.arguments import addresses
from dnnbackend.ops.batch_norm import NORM_OPERANDS, BatchNormProblem, parameter_shape
from dnnbackend.ops.features import Feature
from dnnbackend.planning.runner import Call, Launch, Runner, Trait
from dnnbackend.rocm.activation import Function, translate
from dnnbackend.rocm.api import ONE, ZERO, BatchNormMode
from dnnbackend.rocm.batch_norm_faults import is_faulty
from dnnbackend.rocm.fusion_plan import FusionPlan
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import KERNEL_TYPES, as_4d, describe
from dnnbackend.runtime.spec import TensorSpec

# No channels-last: support depends on MIOpen's version and build, and its fusion misreads it.
# No in-place use: the kernels declare x and y `restrict`.
_HANDLES = frozenset({Feature.PER_ACTIVATION, Feature.ACTIVATION})


def describe_parameters(
    handle: Handle, scale: TensorSpec, data: TensorSpec
) -> tuple[BatchNormMode, Owned]:
    """The mode, and the descriptor that scale, offset, mean and variance share."""
    mode = BatchNormMode.SPATIAL if scale.size == data.shape[1] else BatchNormMode.PER_ACTIVATION
    return mode, describe(handle, as_4d(parameter_shape(scale, data)), scale.dtype)


def _plain(handle: Handle, problem: BatchNormProblem) -> Launch:
    miopen, epsilon = handle.miopen, problem.epsilon
    data = describe(handle, as_4d(problem.x.shape), problem.dtype)
    mode, parameters = describe_parameters(handle, problem.scale, problem.x)

    def inference(call: Call) -> None:
        miopen.miopenBatchNormalizationForwardInference(
            *(handle, mode, ONE, ZERO, data, call.x.pointer, data, call.y.pointer),
            *(parameters, *addresses(call, *NORM_OPERANDS), epsilon),
        )

    def training(call: Call) -> None:
        miopen.miopenBatchNormalizationForwardTraining(
            *(handle, mode, ONE, ZERO, data, call.x.pointer, data, call.y.pointer),
            *(parameters, *addresses(call, "scale", "offset")),
            *(call.factor, *addresses(call, "mean", "variance")),
            *(epsilon, *addresses(call, "saved_mean", "saved_inv_std")),
        )

    def backward(call: Call) -> None:
        miopen.miopenBatchNormalizationBackward(
            *(handle, mode, ONE, ZERO, ONE, ZERO),
            *(data, call.x.pointer, data, call.dy.pointer, data, call.dx.pointer),
            *(parameters, *addresses(call, "scale", "dscale", "doffset")),
            *(epsilon, *addresses(call, "saved_mean", "saved_inv_std")),
        )

    passes = {"inference": inference, "training": training, "backward": backward}
    return handle.warmed_up(problem, passes[problem.kind])


def _fused(handle: Handle, problem: BatchNormProblem, function: Function) -> Launch:
    data = describe(handle, as_4d(problem.x.shape), problem.dtype)
    mode, parameters = describe_parameters(handle, problem.scale, problem.x)
    plan = FusionPlan(handle, data, data, backward=function.backward)
    if problem.kind == "inference":
        plan.normalise(mode, parameters, problem.epsilon)
    elif problem.kind == "training":
        plan.normalise_by_batch(mode, problem.epsilon)
    else:
        plan.normalise_backward(mode)
    plan.activate(function)
    launch, _ = plan.compile(problem)  # only a convolution can need scratch
    return launch


def _has_fusion_operands(problem: BatchNormProblem) -> bool:
    """Whether the problem has the optional operands that the fused kernels always access."""
    needed = {"training": ["mean"], "backward": ["y", "saved_mean"]}.get(problem.kind, [])
    return all(name in problem.operands for name in needed)


def blocks_are_idle(blocks: int, count: int) -> bool:
    """MIOpen's norms reduce each `count` values with a block of up to 1,024 threads."""
    return blocks >= 2**16 and count < 32


def _wastes_threads(problem: BatchNormProblem) -> bool:
    per_channel = problem.kind != "inference" and problem.scale.size == problem.x.shape[1]
    return per_channel and blocks_are_idle(problem.scale.size, problem.count)


def runners(handle: Handle, problem: BatchNormProblem) -> Iterator[Runner]:
    if problem.dtype not in KERNEL_TYPES or is_faulty(problem) or _wastes_threads(problem):
        return
    backward = problem.kind == "backward"
    computes_variance = problem.kind == "training" or (backward and problem.saved_mean is None)
    traits = [Trait.ONE_PASS_VARIANCE] if computes_variance else []
    runner = partial(Runner, handles=_HANDLES, deterministic=True)
    function = translate(problem.activation, problem.dtype, backward)
    if not problem.activation:
        yield runner("miopen", prepare=partial(_plain, handle, problem), traits=traits)
    elif function and _has_fusion_operands(problem):
        prepare = partial(_fused, handle, problem, function)
        yield runner("fusion_na", prepare=prepare, traits=traits + function.traits)
