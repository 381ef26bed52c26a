"""Our own convolutions for NVIDIA's tensor cores, where cuDNN is slow or cannot fuse."""

from collections.abc import Iterator

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores import grouped, implicit_gemm
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.planning.runner import Runner


def runners(device: CudaDevice, problem: ConvolutionBase) -> Iterator[Runner]:
    """To rank first. Where cuDNN or a lowering is faster, they are marked as last resorts."""
    yield from grouped.runners(device, problem)
    yield from implicit_gemm.runners(device, problem)
