"""Transposed convolutions whose windows lie side by side, as when a U-Net doubles its image."""

from collections.abc import Iterator

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores import implicit_gemm
from dnnbackend.cuda.tensor_cores.operands import Operands, can_run, longest_run
from dnnbackend.ops.convolution import ConvolutionDescriptor, convolve
from dnnbackend.ops.features import Feature
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.transposed_convolution import TransposedConvolutionProblem
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.spec import TensorSpec

_OTHER_GEOMETRY = Feature.PADDING, Feature.DILATION, Feature.GROUPS, Feature.FLIP
_PIECE = 8


def _is_tiled(problem: TransposedConvolutionProblem) -> bool:
    window = problem.w.shape[2:]
    covered = tuple(size * taps for size, taps in zip(problem.x.shape[2:], window, strict=True))
    return (
        problem.kind == "forward"
        and problem.features.isdisjoint(_OTHER_GEOMETRY)
        and (problem.conv.stride, problem.y.shape[2:]) == (window, covered)
    )


def _filters(w: TensorSpec) -> TensorSpec:
    """With the axes of a convolution's filters."""
    shape, strides = ((each[1], each[0], *each[2:]) for each in (w.shape, w.strides))
    return TensorSpec(shape, w.dtype, strides, w.aligned)


def _first_phase(problem: TransposedConvolutionProblem) -> FusedConvolutionProblem:
    x, w, y = problem.x, _filters(problem.w), problem.y
    steps = (step * taps for step, taps in zip(y.strides[2:], w.shape[2:], strict=True))
    w = TensorSpec((*w.shape[:2], *(1 for _ in w.shape[2:])), w.dtype, w.strides, w.aligned)
    y = TensorSpec((*y.shape[:2], *x.shape[2:]), y.dtype, (*y.strides[:2], *steps), y.aligned)
    conv = convolve(x, w, ConvolutionDescriptor()).conv
    return FusedConvolutionProblem(
        x=x, w=w, y=y, conv=conv, bias=problem.bias, activation=problem.activation
    )


def phases_of(problem: TransposedConvolutionProblem) -> tuple[implicit_gemm.Phases, ...]:
    axes = zip(problem.w.shape[2:], problem.w.strides[2:], problem.y.strides[2:], strict=True)
    return tuple(implicit_gemm.Phases(*axis) for axis in axes)


def runners(device: CudaDevice, problem: TransposedConvolutionProblem) -> Iterator[Runner]:
    """They need each tap's weights for the channels of `x` to adjoin. Programs arrange that."""
    images = problem.x, _filters(problem.w), problem.y
    is_in_pieces = all(longest_run(each, each.shape[1], _PIECE) == _PIECE for each in images)
    if not (is_in_pieces and _is_tiled(problem)):
        return
    phase = _first_phase(problem)
    if can_run(device, phase, problem.w, problem.y):
        yield from implicit_gemm.runners(device, Operands(phase), phases_of(problem))
