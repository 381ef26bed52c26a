"""Which grouped convolutions cuDNN is fast at."""

from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.runtime.dtypes import HALVES, float32

_TILE = 32  # channels
_MANY_PIXELS = 512
_LONG_FLOPS = 1 << 30


def widths(problem: ConvolutionBase) -> tuple[int, int]:
    """A group's channels and filters."""
    return problem.w.shape[1], problem.w.shape[0] // problem.conv.groups


def are_ragged(problem: ConvolutionBase) -> bool:
    """Whether there are groups that do not fill cuDNN's tiles. It is several times slower then."""
    return problem.conv.groups > 1 and any(width % _TILE for width in widths(problem))


def cudnn_wins(problem: ConvolutionBase) -> bool:
    """Whether its engines come before our kernels for groups. They do only for some gradients."""
    (channels, filters), samples = widths(problem), problem.y.shape[0]
    if problem.conv.groups == 1 or channels != filters or problem.kind == "forward":
        return False
    has_many_pixels = problem.y.size >= _MANY_PIXELS * problem.y.shape[1]
    if problem.dtype == float32:  # by Winograd's method
        suits = problem.w.shape[2:] == (3, 3) and Feature.STRIDE not in problem.features
        return problem.kind == "backward_filter" and suits and channels > _TILE and has_many_pixels
    if problem.dtype not in HALVES:
        return False
    is_last = Feature.CHANNELS_LAST in problem.features
    if problem.kind == "backward_data":
        return is_last and channels == 2 * _TILE and problem.flops >= _LONG_FLOPS
    fills_tiles = not are_ragged(problem) or (is_last and 2 * channels == _TILE)
    return fills_tiles and not (samples == 1 and has_many_pixels)  # it does not split a sample
