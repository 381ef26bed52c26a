from collections.abc import Iterable

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.ops.softmax import SoftmaxProblem
from dnnbackend.planning.runner import Runner


def softmax_runners(device: GpuDevice, problem: SoftmaxProblem) -> Iterable[Runner]:
    return ()
