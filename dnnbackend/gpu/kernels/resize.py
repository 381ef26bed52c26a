"""Resizing by our own kernel."""

from collections.abc import Iterator
from fractions import Fraction
from functools import partial

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.resampling import Band, Resampling
from dnnbackend.gpu.kernels.source import runner
from dnnbackend.ops.resampling import FLOAT32_INTEGERS
from dnnbackend.ops.resize import RESIZE, ResizeMode, ResizeProblem
from dnnbackend.planning.runner import Runner


def _band(problem: ResizeProblem, old: int, new: int) -> Band:
    if problem.mode == ResizeMode.LINEAR:
        start, step, unit = problem.grid(old, new)
        return Band(start, step, unit, unit, new, old)
    wide, narrow = Fraction(old, new).as_integer_ratio()
    return Band(1 - narrow, 2 * wide, 2 * narrow, narrow, new, old)


def _rounds(old: int, new: int) -> bool:
    """Whether nearest's float32 arithmetic can be inexact along an axis."""
    wide, narrow = Fraction(old, new).as_integer_ratio()
    return old > 1 and (narrow.bit_count() > 1 or wide * new > FLOAT32_INTEGERS)


def resampling(problem: ResizeProblem) -> Resampling:
    sizes = problem.sizes
    rounds = problem.mode == ResizeMode.NEAREST and any(_rounds(*each) for each in sizes)
    return Resampling(
        operands=list(problem.operands),
        specs=list(problem.operands.values()),
        mode="ROUNDED" if rounds else problem.mode.name,
        backward=problem.kind == "backward",
        bands=[_band(problem, *each) for each in sizes],
        steps=[problem.nearest_step(*each) for each in sizes] if rounds else [],
    )


def resize_runners(device: GpuDevice, problem: ResizeProblem) -> Iterator[Runner]:
    kernel = runner(partial(resampling(problem).prepare, device))
    yield attrs.evolve(kernel, handles={*kernel.handles, *RESIZE.features})
