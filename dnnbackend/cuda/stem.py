"""Our kernels for a network's first convolution. cuDNN's are made for eight channels or more."""

import math
from collections.abc import Iterator
from functools import partial

import attrs

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.tensor_cores.operands import longest_run
from dnnbackend.gpu.kernels.source import Kernel, common_macros
from dnnbackend.ops.activation import IDENTITY, WITH_ANY_ACTIVATION
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.planning.candidates import place_of
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.runtime.dtypes import HALVES, float16, float32
from dnnbackend.runtime.spec import Layout

_HANDLES = WITH_ANY_ACTIVATION - {
    Feature.DILATION,
    Feature.GROUPS,
    Feature.FLIP,
    Feature.BATCH_NORM,
    Feature.LARGE,
}
_AMPERE = 80
_WARPS = 8
_VECTOR = 8  # filters
_TILE_WIDTH = 16  # the rows of one mma instruction
_BLOCKS_PER_MULTIPROCESSOR = 2
_BLOCK_FILTERS = 96, 64, 48, 32, 16
_MOST_TAPS = 64 * 49  # of all a block's filters, which are in shared memory
_PATCH_COST = 48  # loading it takes as long as multiplying it by so many filters


def _has_stems_shape(problem: ConvolutionBase) -> bool:
    (filters, channels, *window), stride = problem.w.shape, max(problem.conv.stride)
    if problem.kind == "forward":
        fits = filters % _VECTOR == 0 and stride <= (4 if max(window) <= 4 else 2)
    else:
        fits = filters in (32, 64) and stride <= 2
    return (
        fits
        and problem.dtype in HALVES
        and problem.features <= _HANDLES
        and channels <= 4
        and len(window) == 2
        and all(3 <= size <= 7 for size in window)
    )


def _is_stem(problem: ConvolutionBase) -> bool:
    y, bias = problem.y, problem.operands.get("bias")
    side = problem.operands.get("side_input", y)
    return (
        _has_stems_shape(problem)
        and longest_run(y, y.shape[1], _VECTOR) == _VECTOR
        and side == y
        and (bias is None or bias.is_plain)
    )


@attrs.frozen
class _Grid:
    blocks: int
    filters: int  # of a block
    rows_per_warp: int = 1
    warps: int = _WARPS

    @classmethod
    def of(cls, problem: ConvolutionBase, device: CudaDevice) -> "_Grid":
        """Chooses the grid. Each block handles many tiles, to amortise loading the filters."""
        batch, filters, height, width = problem.y.shape
        most = _BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors

        def tiles(rows_per_warp: int) -> int:
            return batch * -(-height // (_WARPS * rows_per_warp)) * -(-width // _TILE_WIDTH)

        if problem.kind == "backward_data":  # its tiles cover the padding too
            return cls(min(2 * tiles(1), most), filters)
        if problem.kind == "backward_filter":
            return cls(min(tiles(1), most), filters)
        # More filters in a block share its patch, but a small image needs more blocks.
        sizes = [n for n in _BLOCK_FILTERS if n * math.prod(problem.w.shape[2:]) <= _MOST_TAPS]
        busy = [n for n in sizes if 2 * tiles(1) * -(-filters // n) >= device.multiprocessors]
        own = min(busy or sizes[-2:], key=lambda n: -(-filters // n) * (n + _PATCH_COST))
        has_room = own <= 64 and max(problem.conv.stride) <= 2
        parts, rows_per_warp = -(-filters // own), 2 if has_room and tiles(1) > most else 1
        blocks = parts * min(tiles(rows_per_warp), max(most // parts, 1))
        if (own, rows_per_warp) == (64, 2):  # each warp reads all the filters, so have fewer warps
            return cls(blocks, own, 2 * rows_per_warp, _WARPS // 2)
        return cls(blocks, own, rows_per_warp)


def _prepare(device: CudaDevice, problem: ConvolutionBase, grid: _Grid) -> Launch:
    (filters, channels, *window), conv = problem.w.shape, problem.conv
    activation = getattr(problem, "activation", IDENTITY)
    options = Feature.BIAS, Feature.SIDE_INPUT, Feature.ACCUMULATE
    macros = {
        **common_macros(problem.operands.values()),
        "T": problem.dtype,
        "PTX_TYPE": '"f16"' if problem.dtype == float16 else '"bf16"',
        "CHANNELS": channels,
        "CHANNELS_ADJOIN": problem.x.strides[1] == problem.w.strides[1] == 1,
        "FILTERS": grid.filters,
        **dict(zip(("WINDOW_H", "WINDOW_W"), window, strict=True)),
        **dict(zip(("STRIDE_H", "STRIDE_W"), conv.stride, strict=True)),
        **{option.name: option in problem.features for option in options},
        "ACTIVATION": activation.mode.name,
        "WARPS": grid.warps,
        "BLOCKS_PER_MULTIPROCESSOR": _BLOCKS_PER_MULTIPROCESSOR,
        "ROWS_PER_WARP": grid.rows_per_warp,
        problem.kind.upper(): True,
    }
    fields = [
        *(filters, problem.x.shape[0], *problem.x.shape[2:], *problem.y.shape[2:]),
        *(before for before, _ in conv.padding),
        *(*problem.x.strides, *problem.w.strides, *problem.y.strides),
        *(activation.alpha, activation.beta, activation.gamma),
        grid.blocks,
    ]
    launches = {problem.kind: grid.blocks}
    if problem.kind == "backward_filter":
        launches["add_shares"] = problem.w.size // 32
    kernels = [
        Kernel(device, "stem", name, macros, fields, "6Q2d", blocks, 32 * grid.warps, __package__)
        for name, blocks in launches.items()
    ]
    by_role = {problem.FIELDS.get(name, name): name for name in (*problem.operands, "scratch")}
    names = [by_role.get(role) for role in ("x", "w", "y", "bias", "side_input", "scratch")]

    def launch(call: Call) -> None:
        given = vars(call)
        pointers = [given[name].pointer if name else 0 for name in names]
        scales = given.get("conv_scale", 1), given.get("side_scale", 1)
        for kernel in kernels:
            kernel(call.stream, *pointers, *scales)

    return launch


def runners(device: CudaDevice, problem: ConvolutionBase) -> Iterator[Runner]:
    if device.capability < _AMPERE:
        return
    if _is_stem(problem):
        grid = _Grid.of(problem, device)
        shares = grid.blocks if problem.kind == "backward_filter" else 0
        yield Runner(
            "stem",
            prepare=partial(_prepare, device, problem, grid),
            scratch_bytes=shares * problem.w.size * float32.itemsize,
            handles=_HANDLES,
            deterministic=True,
        )
    elif (
        problem.kind != "forward"
        and _has_stems_shape(problem)
        and not problem.y.is_packed(Layout.CHANNELS_LAST)
    ):
        yield place_of("other_layout")  # with the copies, still twice as fast as cuDNN
