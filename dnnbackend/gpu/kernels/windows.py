"""Pooling and LRN by our own kernels, for what the vendors' libraries refuse or get wrong."""

import math
from functools import partial

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.image import channel_lanes, image_fields, image_macros
from dnnbackend.gpu.kernels.pointwise import pointwise
from dnnbackend.gpu.kernels.reduction import Operands, Reduction
from dnnbackend.gpu.kernels.source import LONG_SUM, Kernel, blocks_for, runner
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.runtime.dtypes import accumulator
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.spec import TensorSpec

_WIDE_WINDOW = 32  # threads share an average of this many values, as one would mostly wait


def _by_windows(device: GpuDevice, problem: PoolingProblem) -> Launch:
    """Any pooling, with a thread for each vector of the result."""
    pooling, specs, backward = problem.pooling, problem.operands, problem.kind == "backward"
    x, y = ("dx", "dy") if backward else ("x", "y")
    lanes, in_vectors = channel_lanes(problem)
    ones = [1] * (5 - problem.x.rank)
    counts_padding = pooling.mode == "average_inclusive" and not pooling.ceil_mode
    macros = {
        **image_macros(problem, lanes, *pooling.reach, *pooling.stride),
        "CHANNELS_LAST": in_vectors,
        "MODE": pooling.mode.name,
        "INDICES": problem.indices is not None,
        "WINDOW": ", ".join(map(str, [*ones, *pooling.window])),
        "STRIDE": ", ".join(map(str, [*ones, *pooling.stride])),
        "DILATION": ", ".join(map(str, [*ones, *pooling.spacing])),
        "WHOLE_WINDOWS": counts_padding or _stays_inside(problem),
    }
    if pooling.mode != "max" and math.prod(pooling.window) > LONG_SUM:
        macros["REAL"] = "float64"
    before, after = zip(*[(0, 0)] * len(ones), *pooling.padding, strict=True)
    images = image_fields(specs[x], specs[y], problem.indices or specs[y], lanes=lanes)
    name = "pool_backward" if backward else "pool_forward"
    fields, blocks = [*before, *after, *images], blocks_for(problem.outputs[0].size // lanes)
    kernel = Kernel(device, "image pooling", name, macros, fields, "QQQ", blocks)

    def launch(call: Call) -> None:
        indices = call.indices.pointer if problem.indices else 0
        kernel(call.stream, getattr(call, x).pointer, getattr(call, y).pointer, indices)

    return launch


def _stays_inside(problem: PoolingProblem) -> bool:
    """Whether every window lies wholly within x."""
    return not (problem.pooling.ceil_mode or any(map(any, problem.pooling.padding)))


def _as_reduction(problem: PoolingProblem) -> Reduction:
    """An average whose windows stay inside. It sums a view of x that has the window's axes too."""
    x, y, window = problem.x, problem.y, problem.pooling.window
    moves = zip(y.shape[2:], problem.pooling.stride, x.strides[2:], strict=True)
    between = [stride * step if count > 1 else 0 for count, stride, step in moves]
    within = [gap * step for gap, step in zip(problem.pooling.spacing, x.strides[2:], strict=True)]
    strides = (*x.strides[:2], *between, *within)
    ones = (1,) * len(window)
    return Reduction(
        elements=Operands({"x": TensorSpec(y.shape + window, x.dtype, strides, x.aligned)}),
        results=Operands({}, {"y": TensorSpec(y.shape + ones, y.dtype, y.strides + ones)}),
        terms=["x"],
        finish="y = sums[0] * share;",
    )


def pooling_runner(device: GpuDevice, problem: PoolingProblem) -> Runner:
    window = problem.pooling.window
    if problem.pooling.mode != "max" and _stays_inside(problem):
        is_global = window == problem.x.shape[2:]
        if problem.dx and problem.dy:
            if is_global:
                operands = {"dx": problem.dx}, {"dy": problem.dy}
                share = {"share": 1 / math.prod(window)}
                return runner(partial(pointwise, device, "dx = dy * share;", *operands, (), share))
        elif is_global or math.prod(window) >= _WIDE_WINDOW:
            reduction = _as_reduction(problem)
            return runner(partial(reduction.prepare, device), reduction.scratch_bytes)
    return runner(partial(_by_windows, device, problem))


def lrn_runner(device: GpuDevice, problem: LrnProblem) -> Runner:
    lrn, backward, regions = problem.lrn, problem.kind == "backward", Regions()
    terms = TensorSpec.packed(problem.x.shape, accumulator(problem.dtype), problem.layout)
    offsets = [regions.add(terms if backward else 0).offset for _ in range(2)]

    def prepare() -> Launch:
        moves = [1, 0, 0, 0] if lrn.axes == (1,) else [0, 0, 1, 1]
        fields: list[float] = [far * on for far in lrn.reach for on in moves]
        fields += [lrn.bias, lrn.weight, lrn.beta]
        fields += image_fields(problem.x, problem.outputs[0], problem.dy or problem.x, terms)
        macros, blocks = image_macros(problem, 1), blocks_for(problem.x.size)
        kernels = [
            Kernel(device, "image lrn", name, macros, fields, "5Q", blocks)
            for name in (["lrn_backward_terms", "lrn_backward"] if backward else ["lrn_forward"])
        ]

        def launch(call: Call) -> None:
            result, dy = (call.dx, call.dy) if backward else (call.y, call.x)
            buffers = [call.scratch.pointer + offset for offset in offsets]
            for kernel in kernels:
                kernel(call.stream, call.x.pointer, result.pointer, dy.pointer, *buffers)

        return launch

    return runner(prepare, regions.nbytes)
