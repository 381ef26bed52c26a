from collections.abc import Iterable

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.ops.group_norm import GroupNormProblem
from dnnbackend.planning.runner import Runner


def group_norm_runners(device: GpuDevice, problem: GroupNormProblem) -> Iterable[Runner]:
    return ()
