"""Our own kernels for NVIDIA's tensor cores, where cuDNN is slow or cannot fuse."""

from collections.abc import Iterator

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores import grouped, grouped_filter, implicit_gemm
from dnnbackend.cuda.tensor_cores.layer import as_layer
from dnnbackend.cuda.tensor_cores.operands import Operands, can_run
from dnnbackend.cuda.tensor_cores.patches import has_narrow_groups
from dnnbackend.gpu.kernels.depthwise import has_small_groups
from dnnbackend.ops.convolution import ConvolutionBase, ConvolutionDescriptor, convolve
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.linear import LinearProblem
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.spec import TensorSpec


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


def _as_image(matrix: TensorSpec) -> TensorSpec:
    return TensorSpec((*matrix.shape, 1, 1), matrix.dtype, (*matrix.strides, 1, 1), matrix.aligned)


def linear_runners(device: CudaDevice, problem: LinearProblem) -> Iterator[Runner]:
    """Those of the same 1 x 1 convolution, whose operands have the same names and order."""
    layer = as_layer(problem)
    if layer is None or layer.x is None or not problem.activation:  # cuBLASLt fuses the rest
        return
    x, w = _as_image(layer.x), _as_image(layer.w)
    convolution = FusedConvolutionProblem(
        x=x,
        w=w,
        y=_as_image(layer.y),
        conv=convolve(x, w, ConvolutionDescriptor()).conv,
        bias=problem.bias,
        side_input=layer.side_input and _as_image(layer.side_input),
        activation=problem.activation,
    )
    yield from runners(device, convolution)
