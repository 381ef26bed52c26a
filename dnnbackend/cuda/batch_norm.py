"""Batch-norm inference through the legacy API."""

import operator
from collections.abc import Iterator
from functools import partial

from dnnbackend.cuda import legacy
from dnnbackend.cuda.enums import BatchNormMode
from dnnbackend.cuda.handle import Handle
from dnnbackend.ops.batch_norm import NORM_OPERANDS, BatchNormProblem, parameter_shape
from dnnbackend.ops.features import Feature
from dnnbackend.planning.runner import Call, Launch, Runner

_HANDLES = frozenset({Feature.CHANNELS_LAST})
_LARGEST_BATCH = 65535  # the batch is an axis of the kernel's grid

_parameters = operator.attrgetter(*[f"{name}.pointer" for name in NORM_OPERANDS])


def _inference(handle: Handle, problem: BatchNormProblem) -> Launch:
    cudnn = handle.cudnn
    with handle.planning():
        data = legacy.tensor(cudnn, problem, "x")
        channel = legacy.tensor(cudnn, problem, "scale", parameter_shape(problem.scale, problem.x))
    function, epsilon = cudnn.cudnnBatchNormalizationForwardInference, problem.epsilon
    settings = BatchNormMode.SPATIAL, *legacy.overwriting(problem.dtype)

    def launch(call: Call) -> None:
        images = data, call.x.pointer, data, call.y.pointer
        handle.enqueue(
            call.stream, function, *settings, *images, channel, *_parameters(call), epsilon
        )

    return launch


def runners(handle: Handle, problem: BatchNormProblem) -> Iterator[Runner]:
    fits = problem.x.rank > 3 and problem.x.shape[0] <= _LARGEST_BATCH
    if fits and problem.features <= _HANDLES:
        prepare = partial(_inference, handle, problem)
        yield Runner("cudnn", prepare=prepare, handles=_HANDLES, deterministic=True)
