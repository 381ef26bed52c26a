"""1 x 1 convolutions as matrix products. With a row for each channel and a column for each pixel,

    y = w @ x        dx = w.T @ dy        dw = dy @ x.T

cuDNN's best engines for them also call cuBLAS, but offer only one kernel, which may round partial
sums.
"""

import math
from collections.abc import Iterator
from functools import partial

from dnnbackend.cuda.device import HOPPER, CudaDevice
from dnnbackend.cuda.filter_parts import summed
from dnnbackend.cuda.gemm import FUSIONS, Gemm
from dnnbackend.gpu.kernels.source import VECTOR_BYTES
from dnnbackend.gpu.products import as_product
from dnnbackend.ops.activation import IDENTITY
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.dtypes import HALVES, accumulator
from dnnbackend.runtime.spec import Layout, TensorSpec

_PLAIN = frozenset(
    {
        Feature.CHANNELS_LAST,
        Feature.DILATION,  # these two mean nothing to a 1 x 1 filter
        Feature.FLIP,
        Feature.ACCUMULATE,
    }
)
_LONG_PRODUCT_FLOPS = 1 << 29
_TILE = 128  # about how many rows and columns of a result one block computes
_SHORTEST_PIECE = 512  # pixels


def is_plain(problem: ConvolutionBase) -> bool:
    """Whether it is 1 x 1, without stride, padding, groups or fusions."""
    return math.prod(problem.w.shape[2:]) == 1 and problem.features <= _PLAIN


def is_one_matrix(problem: ConvolutionBase) -> bool:
    """Whether the pixels of all samples lie along one axis."""
    return all(spec.is_packed(Layout.CHANNELS_LAST) for spec in problem.images.values())


def _is_product(problem: ConvolutionBase, device: CudaDevice) -> bool:
    # cuBLAS's ReLU has been tried only on Hopper.
    activations = ("identity", "relu") if device.capability == HOPPER else ("identity",)
    # Its bias varies along the result's innermost axis, so that must be the channels.
    handles = _PLAIN | FUSIONS if is_one_matrix(problem) else _PLAIN
    return (
        math.prod(problem.w.shape[2:]) == 1
        and problem.features <= handles
        and getattr(problem, "activation", IDENTITY).mode in activations
    )


def row_alignment(problem: ConvolutionBase) -> int:
    """The longest load, in bytes, that every row of the images' matrices suits."""
    rows = problem.w.shape[:2] if is_one_matrix(problem) else [math.prod(problem.x.shape[2:])]
    return math.gcd(VECTOR_BYTES, *(size * problem.dtype.itemsize for size in rows))


def beats_cudnn(problem: ConvolutionBase) -> bool:
    """cuDNN's heuristic does better only on long, aligned 16-bit products that make an image."""
    is_long = problem.flops >= _LONG_PRODUCT_FLOPS and problem.kind != "backward_filter"
    return not (is_long and problem.dtype in HALVES and row_alignment(problem) == VECTOR_BYTES)


def _transposed(spec: TensorSpec) -> TensorSpec:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (spec.shape, spec.strides))
    return TensorSpec(shape, spec.dtype, strides)


def _matrices(image: TensorSpec, as_one: bool, pieces: int = 1) -> TensorSpec:
    """A matrix for the whole image, or else one for each piece of each sample's pixels."""
    samples, channels, *sizes = image.shape
    pixels = math.prod(sizes)
    if as_one:
        return TensorSpec((channels, samples * pixels), image.dtype, (1, channels))
    piece = pixels // pieces
    strides = channels * pixels, piece, pixels, 1
    return TensorSpec((samples, pieces, channels, piece), image.dtype, strides)


def _pieces(problem: ConvolutionBase, device: CudaDevice) -> int:
    """Into how many pieces to cut each sample, so that a small gradient occupies the whole GPU."""
    samples, pixels = problem.x.shape[0], math.prod(problem.x.shape[2:])
    if samples == 1:  # cuBLAS splits a single product by itself
        return 1
    blocks = samples * math.prod(-(-size // _TILE) for size in problem.w.shape[:2])
    most = min(device.multiprocessors // blocks, pixels // _SHORTEST_PIECE)
    vector = device.alignment // problem.dtype.itemsize
    return next((count for count in range(most, 1, -1) if pixels % (count * vector) == 0), 1)


def _filter_gradient(gemm: Gemm, problem: ConvolutionBase) -> Iterator[Runner]:
    as_one, shape = is_one_matrix(problem), problem.w.shape[:2]
    pieces = _pieces(problem, gemm.device)
    x, dy = (_matrices(each, as_one, pieces) for each in (problem.x, problem.y))
    is_whole = math.prod(x.shape[:-2]) == 1
    dw = TensorSpec(x.shape[:-2] + shape, x.dtype if is_whole else accumulator(x.dtype))
    product = as_product({"dy": dy, "x": _transposed(x), "dw": dw})
    assert product is not None
    if is_whole:
        return gemm.runners(problem, product)
    runners = gemm.runners(problem.with_operands({}, accumulate=False), product)
    return map(partial(summed, gemm.device, problem, dw, TensorSpec(shape, problem.dtype)), runners)


def runners(gemm: Gemm, problem: ConvolutionBase) -> Iterator[Runner]:
    if not _is_product(problem, gemm.device):
        return iter(())
    if problem.kind == "backward_filter":
        return _filter_gradient(gemm, problem)
    w = TensorSpec(problem.w.shape[:2], problem.dtype)
    x, y = (_matrices(each, is_one_matrix(problem)) for each in (problem.x, problem.y))
    is_forward = problem.kind == "forward"
    product = as_product(
        {"w": w, "x": x, "y": y} if is_forward else {"w": _transposed(w), "dy": y, "dx": x}
    )
    assert product is not None
    return gemm.runners(problem, product)
