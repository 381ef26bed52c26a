"""Borders that repeat elements, and their gradients, each in one launch."""

from collections.abc import Iterator
from functools import partial

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.image import channel_lanes, image_fields, image_macros
from dnnbackend.gpu.kernels.source import Kernel, blocks_for, runner
from dnnbackend.ops.padding import WITH_ANY_BORDER, PaddingProblem, PadMode
from dnnbackend.planning.runner import Launch, Runner
from dnnbackend.runtime.dtypes import bool_, uint8


def _prepare(device: GpuDevice, problem: PaddingProblem) -> Launch:
    is_backward = problem.kind == "backward"
    name, x, y = ("pad_backward", "dx", "dy") if is_backward else ("pad_forward", "x", "y")
    lanes, in_vectors = channel_lanes(problem)
    macros = {
        **image_macros(problem, lanes, *problem.y.shape[2:]),
        "CHANNELS_LAST": in_vectors,
        "T": uint8 if problem.dtype == bool_ else problem.dtype,  # `class bool` would not compile
        "MODE": problem.mode.name,
    }
    before = [0] * (5 - problem.x.rank) + [amount for amount, _ in problem.amounts]
    fields = [*before, *image_fields(problem.x, problem.y, lanes=lanes)]
    blocks = blocks_for(problem.outputs[0].size // lanes)
    kernel = Kernel(device, "image padding", name, macros, fields, "QQ", blocks)
    return lambda call: kernel(call.stream, getattr(call, x).pointer, getattr(call, y).pointer)


def padding_runners(device: GpuDevice, problem: PaddingProblem) -> Iterator[Runner]:
    if problem.mode != PadMode.CONSTANT:  # whose gradient is one copy
        yield runner(partial(_prepare, device, problem), also_handles=WITH_ANY_BORDER)
