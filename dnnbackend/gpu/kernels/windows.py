"""Pooling and LRN by our own kernels, for what the vendors' libraries refuse or get wrong."""

import math
from typing import Any

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.source import (
    THREADS,
    VECTOR_BYTES,
    Kernel,
    blocks_for,
    common_macros,
    runner,
)
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.runtime.dtypes import accumulator
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.spec import Layout, TensorSpec

_LONG_SUM = 4096  # a float32 sum of more terms loses too much accuracy
_FEW_ITEMS = 1 << 15  # this few threads leave most of a GPU idle
_TEAM_MEMBERS = 16  # threads that share one window in `pool_in_teams`


def _images(*specs: TensorSpec) -> list[int]:
    """The fields of an `Image` (image.cu) for each spec: five sizes, then five strides."""
    fields = []
    for spec in specs:
        missing = 5 - spec.rank
        fields += [*spec.shape[:2], *[1] * missing, *spec.shape[2:]]
        fields += [*spec.strides[:2], *[0] * missing, *spec.strides[2:]]
    return fields


def _macros(problem: Problem, lanes: int, *reach: int) -> dict[str, Any]:
    """image.cu's macros. `reach` widens INDEX, as the padded input may far exceed any operand."""
    return {
        **common_macros(problem.operands.values(), *reach),
        "REAL": accumulator(problem.dtype),
        "T": problem.dtype,
        "LANES": lanes,
        "CHANNELS_LAST": lanes > 1 or problem.layout == Layout.CHANNELS_LAST,
    }


def _pooling_kernel(problem: PoolingProblem, items: int) -> tuple[str, int]:
    """Chooses the kernel, and returns its name and number of blocks."""
    if problem.kind == "backward":
        return "pool_backward", blocks_for(items)
    is_wide = math.prod(problem.pooling.window) >= 2 * _TEAM_MEMBERS
    if problem.pooling.mode != "max" and is_wide and items <= _FEW_ITEMS:
        return "pool_in_teams", blocks_for(items * _TEAM_MEMBERS)
    return "pool_forward", blocks_for(items)


def pooling_runner(device: GpuDevice, problem: PoolingProblem) -> Runner:
    pooling, specs, backward = problem.pooling, problem.operands, problem.kind == "backward"
    x, y = ("dx", "dy") if backward else ("x", "y")
    lanes = VECTOR_BYTES // problem.dtype.itemsize
    whole = all(spec.aligned and spec.is_packed(Layout.CHANNELS_LAST) for spec in specs.values())
    lanes = lanes if whole and problem.x.shape[1] % lanes == 0 else 1

    def prepare() -> Launch:
        macros = _macros(problem, lanes, *pooling.window, *pooling.stride)
        macros |= {"MODE": pooling.mode.name, "INDICES": problem.indices is not None}
        macros |= {"TEAMS": THREADS // _TEAM_MEMBERS, "MEMBERS": _TEAM_MEMBERS}
        if pooling.mode != "max" and math.prod(pooling.window) > _LONG_SUM:
            macros["REAL"] = "float64"
        ones = [1] * (5 - problem.x.rank)
        before, after = zip(*[(0, 0)] * len(ones), *pooling.padding, strict=True)
        fields = [*ones, *pooling.window, *ones, *pooling.stride, *before, *after]
        fields += _images(specs[x], specs[y], problem.indices or specs[y])
        name, blocks = _pooling_kernel(problem, problem.outputs[0].size // lanes)
        kernel = Kernel(device, "image pooling", name, macros, fields, "QQQ", blocks)

        def launch(call: Call) -> None:
            indices = call.indices.pointer if problem.indices else 0
            kernel(call.stream, getattr(call, x).pointer, getattr(call, y).pointer, indices)

        return launch

    return runner(prepare)


def lrn_runner(device: GpuDevice, problem: LrnProblem) -> Runner:
    lrn, backward, regions = problem.lrn, problem.kind == "backward", Regions()
    terms = TensorSpec.packed(problem.x.shape, accumulator(problem.dtype), problem.layout)
    offsets = [regions.add(terms if backward else 0).offset for _ in range(2)]

    def prepare() -> Launch:
        moves = [1, 0, 0, 0] if lrn.axes == (1,) else [0, 0, 1, 1]
        fields: list[float] = [far * on for far in lrn.reach for on in moves]
        fields += [lrn.bias, lrn.weight, lrn.beta]
        fields += _images(problem.x, problem.outputs[0], problem.dy or problem.x, terms)
        macros, blocks = _macros(problem, 1), blocks_for(problem.x.size)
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
