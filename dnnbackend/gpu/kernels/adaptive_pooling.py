"""Adaptive pooling by our own kernel."""

import math
from collections.abc import Iterator
from functools import partial

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.gathering import Band
from dnnbackend.gpu.kernels.resampling import Resampling
from dnnbackend.gpu.kernels.source import runner
from dnnbackend.ops.adaptive_pooling import AdaptivePoolingProblem
from dnnbackend.planning.candidates import place_of
from dnnbackend.planning.runner import Runner


def _band(old: int, new: int) -> Band:
    """A window holds each element that overlaps its position, when both axes have one length."""
    common = math.gcd(old, new)
    wide, narrow = old // common, new // common
    return Band(wide - narrow, 2 * wide, 2 * narrow, wide + narrow, new, old)


def resampling(problem: AdaptivePoolingProblem) -> Resampling:
    names = ("dy", "dx", "indices") if problem.kind == "backward" else ("x", "y", "indices")
    return Resampling(
        operands={name: problem.operands[name] for name in names if name in problem.operands},
        mode=problem.mode.name,
        bands=[_band(old, new) for old, new in problem.sizes],
    )


def adaptive_pooling_runners(
    device: GpuDevice, problem: AdaptivePoolingProblem
) -> Iterator[Runner]:
    yield place_of("as_reduction")  # a reduction can share one window among blocks
    if not problem.lacks_indices:
        yield runner(partial(resampling(problem).prepare, device))
