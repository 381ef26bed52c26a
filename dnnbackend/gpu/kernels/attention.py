from collections.abc import Iterable

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.ops.attention import AttentionProblem
from dnnbackend.planning.runner import Runner


def attention_runners(device: GpuDevice, problem: AttentionProblem) -> Iterable[Runner]:
    return ()
