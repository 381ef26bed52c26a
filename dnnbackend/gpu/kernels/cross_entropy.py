from collections.abc import Iterable

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.ops.cross_entropy import CrossEntropyProblem
from dnnbackend.planning.runner import Runner


def cross_entropy_runners(device: GpuDevice, problem: CrossEntropyProblem) -> Iterable[Runner]:
    return ()
