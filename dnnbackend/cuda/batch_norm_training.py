"""Batch-norm training and backward through the legacy API's Ex functions."""

from collections.abc import Iterator
from functools import partial

from dnnbackend.cuda import legacy
from dnnbackend.cuda.enums import ActivationMode, BatchNormMode, BatchNormOps, NanPropagation
from dnnbackend.cuda.handle import Handle
from dnnbackend.errors import UnsupportedError
from dnnbackend.gpu.arguments import addresses, queried_size
from dnnbackend.ops.activation import Activation
from dnnbackend.ops.batch_norm import BatchNormProblem, parameter_shape
from dnnbackend.ops.features import Feature
from dnnbackend.planning.runner import Call, Launch, Runner, Trait
from dnnbackend.runtime.dtypes import bfloat16, float16, float32
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.spec import Layout, TensorSpec


def _mode(problem: BatchNormProblem) -> BatchNormMode:
    if Feature.PER_ACTIVATION in problem.features:
        return BatchNormMode.PER_ACTIVATION
    # Channels-last data is 35 times slower in the plain spatial mode.
    last = problem.x.is_packed(Layout.CHANNELS_LAST)
    return BatchNormMode.SPATIAL_PERSISTENT if last else BatchNormMode.SPATIAL


class _Descriptors:
    """The descriptors that both passes need. cuDNN expects None for parts that are not fused."""

    def __init__(self, handle: Handle, problem: BatchNormProblem) -> None:
        cudnn, ops = handle.cudnn, BatchNormOps.BN
        shape = parameter_shape(problem.scale, problem.x)
        if Feature.PER_ACTIVATION in problem.features:  # cuDNN supports it only channels-first
            self.data = legacy.array(cudnn, problem.x)
            self.parameter = legacy.array(cudnn, TensorSpec(shape, problem.scale.dtype))
        else:
            self.data = legacy.tensor(cudnn, problem, "x")
            self.parameter = legacy.tensor(cudnn, problem, "scale", shape)
        self.side = self.data if problem.side_input else None
        self.relu = None
        if problem.activation:
            ops = BatchNormOps.BN_ADD_ACTIVATION if self.side else BatchNormOps.BN_ACTIVATION
            self.relu = legacy.descriptor(cudnn, "Activation")
            nan = NanPropagation.PROPAGATE_NAN
            cudnn.cudnnSetActivationDescriptor(self.relu, ActivationMode.RELU, nan, 0)
        self.modes = _mode(problem), ops
        query = cudnn.cudnnGetBatchNormalizationTrainingExReserveSpaceSize
        self.reserve_bytes = queried_size(query, handle, *self.modes, self.relu, self.data)


def _training(handle: Handle, problem: BatchNormProblem) -> tuple[Launch, int]:
    cudnn = handle.cudnn
    with handle.planning():
        given = _Descriptors(handle, problem)
        data, side, parameter, relu = given.data, given.side, given.parameter, given.relu
        query = cudnn.cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize
        work_bytes = queried_size(query, handle, *given.modes, data, side, data, parameter, relu)
    regions = Regions()
    regions.add(work_bytes)
    reserve_offset = regions.add(given.reserve_bytes).offset  # no backward pass reads it
    settings = *given.modes, *legacy.overwriting(problem.dtype)
    function = cudnn.cudnnBatchNormalizationForwardTrainingEx

    def launch(call: Call) -> None:
        x, z, y, scale, offset = addresses(call, "x", "side_input", "y", "scale", "offset")
        operands = data, x, side, z, data, y, parameter, scale, offset
        running = call.factor, *addresses(call, "mean", "variance")
        saved = problem.epsilon, *addresses(call, "saved_mean", "saved_inv_std")
        scratch = call.scratch.pointer
        spaces = scratch, work_bytes, scratch + reserve_offset, given.reserve_bytes
        handle.enqueue(call.stream, function, *settings, *operands, *running, *saved, relu, *spaces)

    return launch, regions.nbytes


def _backward(handle: Handle, problem: BatchNormProblem) -> tuple[Launch, int]:
    cudnn = handle.cudnn
    with handle.planning():
        given = _Descriptors(handle, problem)
        data, side, parameter, relu = given.data, given.side, given.parameter, given.relu
        query = cudnn.cudnnGetBatchNormalizationBackwardExWorkspaceSize
        described = data, data, data, side, data, parameter, relu
        work_bytes = queried_size(query, handle, *given.modes, *described)
    if given.reserve_bytes:
        raise UnsupportedError("it needs a reserve from cuDNN's own forward pass")
    settings = *given.modes, *legacy.overwriting(problem.dtype) * 2
    function = cudnn.cudnnBatchNormalizationBackwardEx

    def launch(call: Call) -> None:
        x, y, dy, dside, dx = addresses(call, "x", "y", "dy", "dside", "dx")
        images = data, x, data, y, data, dy, side, dside, data, dx
        parameters = parameter, *addresses(call, "scale", "offset", "dscale", "doffset")
        saved = problem.epsilon, *addresses(call, "saved_mean", "saved_inv_std")
        spaces = call.scratch.pointer, work_bytes, None, 0
        handle.enqueue(
            call.stream, function, *settings, *images, *parameters, *saved, relu, *spaces
        )

    return launch, work_bytes


def _can_fuse(problem: BatchNormProblem) -> bool:
    """Whether cuDNN can fuse the activation. It would report a failure only at launch time."""
    return (
        problem.activation == Activation("relu")
        and problem.dtype == float16
        and _mode(problem) == BatchNormMode.SPATIAL_PERSISTENT
        and problem.x.shape[1] % 4 == 0
        and None not in (problem.y, problem.saved_mean)
    )


def _handles(problem: BatchNormProblem) -> set[Feature]:
    if Feature.PER_ACTIVATION in problem.features:
        return {Feature.PER_ACTIVATION}
    fusions = {Feature.ACTIVATION, Feature.SIDE_INPUT} if _can_fuse(problem) else set()
    return {Feature.CHANNELS_LAST, *fusions}


def runners(handle: Handle, problem: BatchNormProblem) -> Iterator[Runner]:
    # With only one value per statistic, the unbiased running variance would divide by zero.
    if problem.x.rank > 3 and problem.count > 1:
        prepare = partial(_training if problem.kind == "training" else _backward, handle, problem)
        traits = [Trait.OVERFLOW] if problem.dtype in (float32, bfloat16) else []
        yield legacy.runner(prepare, handles=_handles(problem), deterministic=True, traits=traits)
