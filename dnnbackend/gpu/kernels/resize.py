from collections.abc import Iterable

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.ops.resize import ResizeProblem
from dnnbackend.planning.runner import Runner


def resize_runners(device: GpuDevice, problem: ResizeProblem) -> Iterable[Runner]:
    return ()
