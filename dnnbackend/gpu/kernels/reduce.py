from collections.abc import Iterable

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.ops.reduce import ReduceProblem
from dnnbackend.planning.runner import Runner


def reduce_runners(device: GpuDevice, problem: ReduceProblem) -> Iterable[Runner]:
    return ()
