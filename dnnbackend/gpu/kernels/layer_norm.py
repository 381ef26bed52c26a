from collections.abc import Iterable

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.ops.layer_norm import LayerNormProblem
from dnnbackend.planning.runner import Runner


def layer_norm_runners(device: GpuDevice, problem: LayerNormProblem) -> Iterable[Runner]:
    return ()
