"""Resizing by our own kernel."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import partial

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.gathering import Band
from dnnbackend.gpu.kernels.resampling import Resampling
from dnnbackend.gpu.kernels.source import runner
from dnnbackend.ops.resize import RESIZE, ResizeMode, ResizeProblem
from dnnbackend.planning.candidates import place_of
from dnnbackend.planning.runner import Runner


def _band(problem: ResizeProblem, old: int, new: int) -> Band:
    if problem.mode == ResizeMode.LINEAR:
        start, step, unit = problem.grid(old, new)
        return Band(start, step, unit, unit, new, old)
    wide, narrow = Fraction(old, new).as_integer_ratio()
    return Band(1 - narrow, 2 * wide, 2 * narrow, narrow, new, old)


def resampling(problem: ResizeProblem) -> Resampling:
    sizes = problem.sizes
    bands = [_band(problem, *each) for each in sizes]
    if problem.mode == ResizeMode.NEAREST and not all(problem.is_exact(*each) for each in sizes):
        steps = [problem.nearest_step(*each) for each in sizes]
        return Resampling(operands=problem.operands, mode="ROUNDED", bands=bands, steps=steps)
    return Resampling(operands=problem.operands, mode=problem.mode.name, bands=bands)


def resize_runners(device: GpuDevice, problem: ResizeProblem) -> Iterator[Runner]:
    if problem.kind == "backward" and math.prod(problem.x.shape[2:]) == 1:
        yield place_of("as_broadcast")  # a reduction can share one sum among blocks
    yield runner(partial(resampling(problem).prepare, device), also_handles=RESIZE.features)
