"""The convolution solutions that MIOpen offers although they would give a wrong answer."""

import math
import operator

from dnnbackend.ops.convolution import ConvolutionProblem, filter_reach
from dnnbackend.ops.problem import INDEX_LIMIT
from dnnbackend.ops.window import padded_sizes
from dnnbackend.rocm.api import ConvAlgorithm, ConvSolution
from dnnbackend.rocm.solvers import NAIVE
from dnnbackend.runtime.dtypes import HALVES
from dnnbackend.runtime.spec import Layout

# The ConvOcl* solvers, which only a full Find reaches. They keep partial sums in the data's type.
_OPENCL_IDS = (8, 9, 11, 13, *range(18, 26))
_MAX_NAIVE_BLOCKS = 2**32 // 256  # HIP counts a grid's threads in 32 bits
_SHARED_ELEMENTS = 2**16 // 4


def is_correct(problem: ConvolutionProblem, solution: ConvSolution) -> bool:
    if solution.algorithm == ConvAlgorithm.GEMM:
        return _im2col_fits(problem) and not _sums_in_16_bits(problem)
    if solution.solution_id in _OPENCL_IDS:
        return problem.dtype not in HALVES
    has_naive_grid = solution.solution_id in NAIVE and problem.kind != "backward_filter"
    return not has_naive_grid or _naive_blocks(problem) < _MAX_NAIVE_BLOCKS


def is_safe_to_find(problem: ConvolutionProblem) -> bool:
    """Find runs every solution, so none may overrun its memory. Inaccurate ones do no harm."""
    return _im2col_fits(problem) and _naive_blocks(problem) < _MAX_NAIVE_BLOCKS


def _im2col_fits(problem: ConvolutionProblem) -> bool:
    return _im2col_size(problem) < INDEX_LIMIT and _im2col_tile_fits(problem)


def _im2col_size(problem: ConvolutionProblem) -> int:
    return problem.x.shape[1] * math.prod(problem.w.shape[2:] + problem.y.shape[2:])


def _im2col_tile_fits(problem: ConvolutionProblem) -> bool:
    """Whether MIOpen gives the 2-D im2col kernel as much shared memory as the kernel uses."""
    if problem.x.rank != 4 or problem.kind == "backward_data":
        return True
    _, channels, height, width = problem.x.shape
    rows, columns = filter_reach(problem.w.shape[2:], problem.conv.dilation)
    padded = padded_sizes((height, width), problem.conv.padding)
    down, across = map(min, problem.conv.stride, padded)  # clamped as in the descriptor
    if (down, across) == (1, 1) and max(problem.y.shape[2:]) <= 8 and channels % 4 == 0:
        # A block then copies four whole channels. With a smaller tile it would skip three of them.
        return 4 * height * width <= 4 * (rows + 1) * (columns + 31) <= _SHARED_ELEMENTS
    tile_bytes = 4 * (rows + 7 * down) * (columns + 31 * across)
    return tile_bytes < INDEX_LIMIT


def _sums_in_16_bits(problem: ConvolutionProblem) -> bool:
    """GEMM rounds each sample's part of dw, and each window's part of dx, before it adds them."""
    if problem.dtype not in HALVES or problem.kind == "forward":
        return False
    if problem.kind == "backward_filter":
        return problem.x.shape[0] > 1
    reach = filter_reach(problem.w.shape[2:], problem.conv.dilation)
    return any(map(operator.gt, reach, problem.conv.stride))


def _naive_blocks(problem: ConvolutionProblem) -> int:
    batch, channels, rows, *_ = problem.outputs[0].shape
    channels_last = problem.layout == Layout.CHANNELS_LAST
    return batch * (problem.conv.groups * rows if channels_last else channels)
