"""A plain tiled matrix product, for when no vendor's library can serve."""

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.axes import axes_fields, item_count, merged_axes
from dnnbackend.gpu.kernels.source import Kernel, blocks_for, common_macros
from dnnbackend.ops.matmul import MatmulProblem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.runtime.views import broadcast_strides

_TILE = 16


def matmul(device: GpuDevice, problem: MatmulProblem) -> Launch:
    specs, (*_, rows, columns) = (problem.y, problem.a, problem.b), problem.y.shape
    strides = [broadcast_strides(spec, problem.y.shape) for spec in specs]
    batch = merged_axes(problem.y.shape[:-2], [each[:-2] for each in strides])
    fields = [*axes_fields(batch), rows, columns, problem.a.shape[-1], int(problem.accumulate)]
    fields += [step for each in strides for step in each[-2:]]
    blocks = blocks_for(item_count(batch) * -(-rows // _TILE) * -(-columns // _TILE), 1)
    macros = {**common_macros(specs), "FACTOR": problem.dtype, "RESULT": problem.y.dtype}
    kernel = Kernel(device, "matmul", "matmul", macros, fields, "QQQ", blocks, _TILE * _TILE)

    def launch(call: Call) -> None:
        kernel(call.stream, call.y.pointer, call.a.pointer, call.b.pointer)

    return launch
