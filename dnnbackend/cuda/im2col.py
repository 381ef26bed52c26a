"""Where a copy of the windows and one product are faster than cuDNN."""

import math

from dnnbackend.cuda import groups, one_by_one
from dnnbackend.cuda.device import HOPPER, CudaDevice
from dnnbackend.gpu.kernels.depthwise import has_small_groups
from dnnbackend.gpu.kernels.source import VECTOR_BYTES
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.runtime.dtypes import FLOATS, HALVES, accumulator, float32

_GAPS_OR_OVERLAPS = frozenset({Feature.PADDING, Feature.DILATION})
_HIGH_REUSE = 256
_CHANNEL_VECTOR = 8
_SHORTEST_ROW = 32  # elements
_DEEP_SUM = 4096  # terms
_FEW_RESULTS = 1 << 20
_MANY_VOXELS = 1 << 14
_WIDEST_OWN_GROUP = 64  # that our kernels take


def _reuse(problem: ConvolutionBase) -> float:
    """Multiply-adds for each element of the windows and the output. Copies cost less with more."""
    filters, depth = problem.w.shape[0], math.prod(problem.w.shape[1:])
    return filters * depth / (filters + depth)


def _for_one_by_one(problem: ConvolutionBase) -> bool:
    """The copy puts channels-first samples side by side, and so makes one product of them."""
    samples, pixels = problem.x.shape[0], math.prod(problem.x.shape[2:])
    if samples == 1 or one_by_one.is_one_matrix(problem):
        return False
    itemsize, alignment = problem.dtype.itemsize, one_by_one.row_alignment(problem)
    part_bytes = accumulator(problem.dtype).itemsize * _reuse(problem)
    if problem.kind == "backward_filter" and part_bytes > itemsize * pixels:
        return True  # each sample's part of dw would be larger than the sample
    # Tensor cores starve on short loads. The shorter they are, the sooner the copies pay.
    gains_vectors = alignment < VECTOR_BYTES and samples * pixels * itemsize % VECTOR_BYTES == 0
    pays = _reuse(problem) >= 10 * alignment and problem.flops >= alignment << 26
    return problem.dtype in HALVES and gains_vectors and pays


def _for_patches(problem: ConvolutionBase, has_tensor_cores: bool) -> bool:
    """The windows tile the input, as in a patch embedding, so the copy is no larger than it."""
    if _reuse(problem) >= _HIGH_REUSE:
        return True
    has_channel_vectors = problem.x.shape[1] % _CHANNEL_VECTOR == 0
    if has_tensor_cores:
        return not has_channel_vectors  # cuDNN's kernels would pad every tap
    # Without tensor cores, cuDNN's gradients are slow enough to pay for the copy.
    return problem.kind == "backward_data" or (problem.kind != "forward" and has_channel_vectors)


def _for_deep_sums(problem: ConvolutionBase) -> bool:
    """A few long sums leave most of the GPU idle in cuDNN's float32 kernels. cuBLAS splits them."""
    if problem.kind == "backward_filter":
        return problem.x.rank == 5 and problem.y.size >= _MANY_VOXELS * problem.y.shape[1]
    is_deep = math.prod(problem.w.shape[1:]) >= _DEEP_SUM and _reuse(problem) >= _HIGH_REUSE / 2
    return problem.kind == "forward" and is_deep and problem.y.size <= _FEW_RESULTS


def _for_groups(problem: ConvolutionBase) -> bool:
    """With a 1 x 1 window, the groups are a batch of products."""
    channels, filters = groups.widths(problem)
    is_wide = max(channels, filters) > _WIDEST_OWN_GROUP and not has_small_groups(problem)
    is_plain = math.prod(problem.w.shape[2:]) == 1 and Feature.PADDING not in problem.features
    if not (is_plain and is_wide and groups.are_ragged(problem)):
        return False
    if problem.kind == "backward_filter":  # cuBLAS does not split the long sums of a batch
        return problem.dtype in HALVES and problem.y.size <= _DEEP_SUM * problem.y.shape[1]
    if problem.kind == "forward" and problem.dtype in HALVES:  # ours reads vectors where they lie
        return Feature.CHANNELS_LAST not in problem.features or channels % _CHANNEL_VECTOR > 0
    if problem.kind == "forward" and problem.x.shape[0] > 1:
        return filters >= channels  # fewer do not pay for the copy of the input
    return True


def needs_no_copy(device: CudaDevice, problem: ConvolutionBase) -> bool:
    """Whether `patch_rows`, where it applies, leaves one product or suits Hopper's kernel."""
    if problem.w.shape[2:] == problem.x.shape[2:]:  # cuDNN can take sixty times as long
        return True
    filters, row = problem.w.shape[0], problem.w.shape[1] * problem.w.shape[-1]
    has_vectors = math.gcd(filters, row) % _CHANNEL_VECTOR == 0 and row >= _SHORTEST_ROW
    return device.capability == HOPPER and problem.dtype in HALVES and has_vectors


def is_fastest(problem: ConvolutionBase, allow_tf32: bool) -> bool:
    if problem.dtype not in FLOATS:
        return False
    if Feature.GROUPS in problem.features:
        return _for_groups(problem)
    if one_by_one.is_plain(problem):
        return _for_one_by_one(problem)
    has_tensor_cores = problem.dtype in HALVES or (problem.dtype == float32 and allow_tf32)
    tiles_input = problem.w.shape[2:] == problem.conv.stride and Feature.STRIDE in problem.features
    if tiles_input and not problem.features & _GAPS_OR_OVERLAPS:
        return _for_patches(problem, has_tensor_cores)
    return problem.dtype == float32 and not has_tensor_cores and _for_deep_sums(problem)
