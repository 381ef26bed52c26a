"""Our own kernels for NVIDIA's tensor cores, where cuDNN is slow or cannot fuse."""

from collections.abc import Iterator

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores import grouped, grouped_filter, implicit_gemm
from dnnbackend.cuda.tensor_cores.operands import Operands, can_run
from dnnbackend.cuda.tensor_cores.patches import has_narrow_groups
from dnnbackend.gpu.kernels.depthwise import has_small_groups
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.planning.runner import Runner


def runners(device: CudaDevice, problem: ConvolutionBase) -> Iterator[Runner]:
    """To rank first. Where cuDNN or a lowering is faster, they are marked as last resorts."""
    if problem.x.rank < 4 or not can_run(device, problem):  # the core lowers 1-D to 2-D
        return
    operands = Operands(problem)
    if has_narrow_groups(operands):
        kernel = grouped_filter if problem.kind == "backward_filter" else grouped
        yield from kernel.runners(device, operands)
    elif problem.kind == "forward" and not has_small_groups(problem):
        yield from implicit_gemm.runners(device, operands)
