"""The geometry of im2col: tiles of a convolution's output, and the taps that each one reads."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.runtime.spec import Shape

Tile = tuple[range, ...]  # the samples, then the output positions along each spatial axis


class Run(NamedTuple):
    """Consecutive taps along one axis that fall inside the image for the same outputs."""

    taps: range
    outputs: range
    start: int  # the input position that the first tap reads for the first output


def tiles(sizes: Shape, most: int) -> Iterator[Tile]:
    """Even parts of at most `most` positions, the largest first. Inner axes stay whole."""
    axis = next(at for at in range(len(sizes)) if math.prod(sizes[at + 1 :]) <= most)
    size, inner = sizes[axis], sizes[axis + 1 :]
    parts = math.ceil(size / (most // math.prod(inner)))
    step = math.ceil(size / parts)
    for outer in itertools.product(*map(range, sizes[:axis])):
        singles = [range(index, index + 1) for index in outer]
        for start in range(0, size, step):
            yield (*singles, range(start, min(start + step, size)), *map(range, inner))


def runs(problem: ConvolutionProblem, axis: int, outputs: range, disjoint: bool) -> list[Run]:
    """All taps along a spatial axis that reach the image for some of these outputs.

    With `disjoint`, no run reaches one input position twice, so it can be written as well as read.
    """
    conv, size, window = problem.conv, problem.x.shape[2 + axis], problem.w.shape[2 + axis]
    stride, dilation, (before, _) = conv.stride[axis], conv.dilation[axis], conv.padding[axis]

    def inside(tap: int) -> range:
        offset = tap * dilation - before
        first, last = -(offset // stride), (size - 1 - offset) // stride
        return range(max(first, outputs.start), min(last + 1, outputs.stop))

    found = []
    for reached, group in itertools.groupby(range(window), inside):
        taps = list(group)
        longest = math.ceil(stride / dilation) if disjoint and len(reached) > 1 else len(taps)
        for first in taps[::longest] if reached else ():
            start = reached.start * stride + first * dilation - before
            found.append(Run(range(first, min(first + longest, taps[-1] + 1)), reached, start))
    return found
