from collections.abc import Iterable

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingProblem
from dnnbackend.planning.runner import Runner


def adaptive_pooling_runners(
    device: GpuDevice, problem: AdaptivePoolingProblem
) -> Iterable[Runner]:
    return ()
