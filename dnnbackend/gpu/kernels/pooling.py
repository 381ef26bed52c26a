"""Pooling by our own kernel, for what the vendors' libraries refuse or get wrong."""

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.source import VECTOR_BYTES, Kernel, blocks_for, index_type
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.runtime.dtypes import accumulator
from dnnbackend.runtime.spec import Layout, TensorSpec


def _lane_count(problem: PoolingProblem) -> int:
    lanes = VECTOR_BYTES // problem.dtype.itemsize
    specs = problem.operands.values()
    whole = all(spec.aligned and spec.is_packed(Layout.CHANNELS_LAST) for spec in specs)
    return lanes if whole and problem.x.shape[1] % lanes == 0 else 1


def _image(spec: TensorSpec) -> list[int]:
    missing = 5 - spec.rank
    sizes = [*spec.shape[:2], *[1] * missing, *spec.shape[2:]]
    return [*sizes, *spec.strides[:2], *[0] * missing, *spec.strides[2:]]


def pooling(device: GpuDevice, problem: PoolingProblem) -> Launch:
    descriptor, lanes = problem.pooling, _lane_count(problem)
    macros = {
        "REAL": accumulator(problem.dtype),
        "INDEX": index_type(problem.operands.values()),
        "T": problem.dtype,
        "MODE": descriptor.mode.name,
        "LANES": lanes,
        "CHANNELS_LAST": lanes > 1 or problem.layout == Layout.CHANNELS_LAST,
    }
    missing = 5 - problem.x.rank
    before, after = zip(*[(0, 0)] * missing, *descriptor.padding, strict=True)
    ones = [1] * missing
    fields = [*ones, *descriptor.window, *ones, *descriptor.stride, *before, *after]
    fields += [*_image(problem.x), *_image(problem.y)]
    blocks = blocks_for(problem.y.size // lanes)
    kernel = Kernel(device, "pooling", "pool_forward", macros, fields, "QQ", blocks)

    def launch(call: Call) -> None:
        kernel(call.stream, call.x.pointer, call.y.pointer)

    return launch
