"""Products and convolutions with any epilogue, on Hopper's copy engine and warpgroup products."""

from typing import Any

from dnnbackend.cuda.device import HOPPER, CudaDevice
from dnnbackend.cuda.tensor_cores import tensor_maps
from dnnbackend.cuda.tensor_cores.layer import Layer, activation_fields, is_in_pieces
from dnnbackend.cuda.tensor_cores.schedule import (
    BARRIER_BYTES,
    GATE_ROWS,
    MOST_STAGES,
    Schedule,
    claimed_bytes,
)
from dnnbackend.cuda.tensor_cores.tensor_maps import MAP_ALIGNMENT, MAP_BYTES, MapAt
from dnnbackend.gpu.kernels.axes import radix_fields
from dnnbackend.gpu.kernels.source import WARP, Kernel
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.prologue import X_NORM_OPERANDS, PrologueProblem
from dnnbackend.planning.runner import Launch
from dnnbackend.runtime.dtypes import DType, float16
from dnnbackend.runtime.stream import Stream

_FILES = (
    "instructions copy_engine warpgroup warpgroup_prologue "
    "pipelined_tiles pipelined_epilogue pipelined"
)
_MOST_PREFETCHED_BYTES = 8 << 20
_LINE_BYTES = 128  # of the L2 cache


def _takes_prologue(layer: Layer) -> bool:
    operands, prologue = layer.problem.operands, layer.prologue
    return (
        layer.x is not None
        and layer.depth == layer.problem.w.shape[1]
        and prologue.activation.mode not in ("log", "power")  # the zeros after x must stay finite
        and all(operands[name].is_plain for name in X_NORM_OPERANDS if prologue.has_norm)
        and (prologue.gate is None or is_in_pieces(prologue.gate))
    )


def can_run(device: CudaDevice, layer: Layer) -> bool:
    """Whether the copy engine can address every operand. Only y may do without it."""
    matrices = layer.x, layer.w, layer.side_input and layer.y, layer.side_input
    return (
        device.capability == HOPPER
        and all(is_in_pieces(each) for each in matrices if each)
        and (layer.bias is None or layer.bias.is_plain)
        and (layer.x is not None or tensor_maps.has_windows(layer.problem))
        and (not isinstance(layer.problem, PrologueProblem) or _takes_prologue(layer))
    )


def product_macros(columns: int, dtype: DType) -> dict[str, str]:
    """For warpgroup.cu. The instruction names each register, so C++ cannot state every width."""
    count, kind = columns // 2, "f16" if dtype == float16 else "bf16"
    registers = ", ".join(f"%{i}" for i in range(count))
    pairs = ", ".join(f"%{count + 1 + i}" for i in range(4))
    start = f'"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {{{registers}}}'
    operands = ", ".join(f'"+f"(sums[{i}])' for i in range(count)) + ' : "l"(w)'
    return {
        "WGMMA(sums, x, w)": (
            f'asm volatile({start}, %{count + 1}, %{count}, 1, 1, 1, 0, 0;" : {operands}, "l"(x))'
        ),
        "WGMMA_OF_PAIRS(sums, x, w)": (
            f'asm volatile({start}, {{{pairs}}}, %{count}, 1, 1, 1, 0;" : {operands}, '
            '"r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]))'
        ),
    }


def _macros(schedule: Schedule) -> dict[str, Any]:
    layer, tile, step = schedule.layer, schedule.tile, schedule.step
    return {
        **layer.macros,
        "TILE_ROWS": tile.rows,
        "TILE_COLUMNS": tile.columns,
        "TEAMS": tile.teams,
        "MEMBERS": tile.members,
        "SPLITS": tile.splits,
        "BOX_COLUMNS": tile.box_columns,
        "BUFFERS": schedule.buffers,
        "REGISTERS": tile.registers,
        "X_AS": "MATRIX" if layer.x else "PATCHES" if tile.in_patches else "WINDOWS",
        "TAPS_DOWN": step.window[0],
        "TAPS_ACROSS": step.window[1],
        "Y_IN_PIECES": is_in_pieces(layer.y),
        "BAND": schedule.band,
        "DEPTH": step.depth,
        "MOST_STAGES": MOST_STAGES,
        "BARRIER_BYTES": BARRIER_BYTES,
        "X_NORM": layer.prologue.has_norm,
        "X_ACTIVATION": layer.prologue.activation.mode.name,
        "GATE": layer.prologue.gate is not None,
        **product_macros(tile.columns, layer.problem.dtype),
    }


def _slide_fields(schedule: Schedule, axis: int) -> list[int]:
    problem = schedule.layer.problem
    if schedule.layer.x:
        return [0] * 9
    assert isinstance(problem, ConvolutionBase)
    return [
        *radix_fields(problem.y.shape[2 + axis]),
        *radix_fields(schedule.row_tiles[1 + axis]),
        *radix_fields(problem.w.shape[2 + axis]),
        *(problem.conv.stride[axis], problem.conv.dilation[axis], problem.conv.padding[axis][0]),
    ]


def prefetched_bytes(layer: Layer) -> int:
    """Of w, from its start. Where its rows overlap, it ends before its size would say."""
    return min(layer.w.extent[1], _MOST_PREFETCHED_BYTES)


def _fields(schedule: Schedule) -> list[float]:
    layer, prologue = schedule.layer, schedule.layer.prologue
    prefetched = prefetched_bytes(layer)
    return [
        *(schedule.tiles, layer.rows, layer.columns, layer.channels),
        *(schedule.steps, schedule.stages, schedule.keeps_w),
        *(prefetched, -(-prefetched // (schedule.blocks * _LINE_BYTES)) * _LINE_BYTES),
        *(*layer.y.strides, (layer.side_input or layer.y).strides[0]),
        *radix_fields(schedule.column_tiles),
        *radix_fields(-(-layer.channels // schedule.step.depth)),
        *radix_fields(prologue.rows_per_sample),
        *_slide_fields(schedule, 0),
        *_slide_fields(schedule, 1),
        *activation_fields(layer.activation),
        *activation_fields(prologue.activation),
        prologue.epsilon,
    ]


def _x_map(device: CudaDevice, schedule: Schedule) -> MapAt:
    layer, tile, step = schedule.layer, schedule.tile, schedule.step
    if layer.x:
        return tensor_maps.rows(device, layer.x, step.depth, tile.rows)
    if tile.in_patches:
        return tensor_maps.patches(device, layer.problem.x, step.depth, *step.patch)
    assert isinstance(layer.problem, ConvolutionBase)
    return tensor_maps.windows(device, layer.problem, step.depth, tile.rows)


def _w_map(device: CudaDevice, schedule: Schedule) -> MapAt:
    layer, step = schedule.layer, schedule.step
    sizes = layer.channels, layer.columns, layer.taps
    box = step.depth, schedule.tile.columns, step.window[0] * step.window[1]
    return tensor_maps.boxes(device, sizes, (layer.w.strides[0], layer.channels), box)


def _result_map(device: CudaDevice, schedule: Schedule, name: str) -> MapAt:
    layer, columns = schedule.layer, schedule.tile.box_columns
    if not is_in_pieces(layer.y):
        return lambda address: b""
    if schedule.tile.in_patches:
        image = layer.problem.operands.get(name, layer.problem.y)
        return tensor_maps.patches(device, image, columns, 2, 8)
    return tensor_maps.rows(device, getattr(layer, name) or layer.y, columns, 16)


def prepare(device: CudaDevice, schedule: Schedule) -> Launch:
    layer, tile, fields = schedule.layer, schedule.tile, _fields(schedule)
    kernel = Kernel(
        device,
        _FILES,
        "pipelined",
        _macros(schedule),
        fields,
        f"{-8 * len(fields) % MAP_ALIGNMENT}x" + 5 * f"{MAP_BYTES}s" + "8Q",
        schedule.blocks,
        WARP * (4 * tile.warpgroups + (4 if tile.registers else 1)),
        __package__,
        claimed_bytes(device, schedule),
    )
    x_at, w_at = _x_map(device, schedule), _w_map(device, schedule)
    y_at, side_at = (_result_map(device, schedule, name) for name in ("y", "side_input"))
    gates = layer.prologue.gate or layer.y
    gate_at = tensor_maps.rows(device, gates, schedule.step.depth, GATE_ROWS)

    def run(
        stream: Stream, x: int, w: int, y: int, bias: int, side: int, gate: int, *norm: int
    ) -> None:
        optional = side_at(side) if side else b"", gate_at(gate) if gate else b""
        kernel(stream, x_at(x), w_at(w), y_at(y), *optional, w, bias, side, y, *norm)

    return layer.launch(run, "gate", *X_NORM_OPERANDS)
