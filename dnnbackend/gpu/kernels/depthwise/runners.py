"""Says which problems the kernels take, and builds their launches."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.axes import axes_fields, merged_axes, radix_fields
from dnnbackend.gpu.kernels.depthwise.choice import choose_tiling
from dnnbackend.gpu.kernels.depthwise.tiles import Layer, Tile, Tiling, ceil_div, in_3d
from dnnbackend.gpu.kernels.source import THREADS, Kernel, common_macros
from dnnbackend.ops.activation import IDENTITY, WITH_ANY_ACTIVATION
from dnnbackend.ops.batch_norm import NORM_OPERANDS
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.ops.window import padded_sizes
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.planning.shortcut import Addresses, AddressLaunch
from dnnbackend.runtime.dtypes import float32, int8
from dnnbackend.runtime.spec import TensorSpec, packed_strides
from dnnbackend.runtime.stream import Stream

_HANDLES = WITH_ANY_ACTIVATION - {Feature.PER_ACTIVATION, Feature.LARGE}
_SMALL_GROUP, _MEDIUM_GROUP = 8, 64  # channels
_MAX_STEP = 1 << 14  # of a stride or a dilation, so that positions fit in 32 bits
_MAX_PADDED = 1 << 29
_MAX_TILE_SIDE = 16  # cells

_Kernel = partial(Kernel, package=__package__)


def _grid(tiling: Tiling) -> list[int]:
    tile = tiling.tile
    radices = tiling.lanes, tiling.workers, tiling.lane_blocks, *reversed(tile.counts)
    return [
        tile.lane_count,
        tile.count,
        *(field for each in radices for field in radix_fields(each)),
    ]


def _image(spec: TensorSpec) -> list[int]:
    return [*in_3d(spec.shape[2:], 1), *spec.strides[:2], *in_3d(spec.strides[2:], 0)[:2]]


def _flipped(problem: ConvolutionBase) -> tuple[int, tuple[int, ...]]:
    """The offset of the filter's first tap, and the strides that lead from there."""
    w = problem.w
    if not problem.conv.flip_filter:
        return 0, w.strides
    last = sum((size - 1) * step for size, step in zip(w.shape[2:], w.strides[2:], strict=True))
    return last, (*w.strides[:2], *(-step for step in w.strides[2:]))


def _filter(layer: Layer) -> list[int]:
    problem = layer.problem
    origin, (by_filter, by_channel, *by_tap) = _flipped(problem)
    by_group = problem.w.shape[0] // problem.conv.groups * by_filter
    out_and_in = (by_channel, by_filter) if layer.is_backward else (by_filter, by_channel)
    return [origin, by_group, *out_and_in, *in_3d(tuple(by_tap), 0)]


def _overshoot(layer: Layer) -> int:
    """A bound on how far outside an image a tile's offsets may point."""
    problem = layer.problem
    steps = [in_3d(spec.strides[2:], 0) for spec in (layer.source, layer.result, layer.side)]
    pads = in_3d(tuple(map(sum, problem.conv.padding)), 0)
    return sum(
        (pad + (_MAX_TILE_SIDE * axis.stride + axis.window) * axis.dilation) * max(map(abs, step))
        for axis, pad, *step in zip(layer.axes, pads, *steps, strict=True)
    )


def _access(spec: TensorSpec, vector: tuple[int, int]) -> str:
    return ", ".join(map(str, (*vector, spec.strides[-1])))


def _macros(tile: Tile) -> dict[str, Any]:
    layer = tile.layer
    direction = "Backward" if layer.is_backward else "Forward"
    axes = [
        f"{direction}<{axis.window}, {axis.stride}, {axis.dilation}, {axis.padding}, {cells}>"
        for axis, cells in zip(tile.axes, tile.cells, strict=True)
    ]
    return {
        **common_macros(layer.problem.operands.values(), _overshoot(layer)),
        **dict(zip(("DEPTH", "ROWS", "COLUMNS"), axes, strict=True)),
        "T": layer.source.dtype,
        "RESULT": layer.result.dtype,
        "SUM": layer.sum_type,
        "GROUP_INS": layer.group_ins,
        "GROUP_OUTS": layer.group_outs,
        "OUTS": tile.outs,
        "TERMS": tile.terms,
        "SOURCE_ACCESS": _access(layer.source, tile.source_vector),
        "RESULT_ACCESS": _access(layer.result, tile.result_vector),
        "SIDE_ACCESS": _access(layer.side, tile.result_vector),
        "ADJACENT_COLUMNS": layer.has_adjacent_columns,
        "ROWS_AHEAD": tile.rows_ahead,
        "RESIDENT_BLOCKS": tile.resident_blocks,
    }


def _convolve(device: GpuDevice, tiling: Tiling) -> Launch:
    tile, layer = tiling.tile, tiling.tile.layer
    problem, operands = layer.problem, layer.problem.operands
    activation = getattr(problem, "activation", IDENTITY)
    options = Feature.SCALED, Feature.BIAS, Feature.BATCH_NORM, Feature.SIDE_INPUT
    macros = {
        **_macros(tile),
        **{option.name: option in problem.features for option in options},
        "BIAS_TYPE": float32 if problem.dtype == int8 else problem.dtype,
        "ACTIVATION": activation.mode.name,
        "MAX_LANES": tile.max_lanes,
        "UNROLLS": tile.unrolls,
    }
    fields = [
        *_grid(tiling),
        *(*_image(layer.source), *_image(layer.result), *_image(layer.side), *_filter(layer)),
        *(operands[n].strides[0] if n in operands else 0 for n in ("bias", *NORM_OPERANDS)),
        float(getattr(problem, "epsilon", None) or 0),
        *(activation.alpha, activation.beta, activation.gamma),
    ]
    values = f"{1 + len(operands)}Q" + "2d" * bool(problem.scaled)
    shape = tiling.blocks, tiling.lanes * tiling.workers
    kernel = _Kernel(device, "tiles convolve", "convolve", macros, fields, values, *shape)
    if not problem.scaled:
        return AddressLaunch(problem, lambda stream, addresses: kernel(stream, *addresses))

    def launch(call: Call) -> None:
        pointers = [getattr(call, name).pointer for name in operands]
        kernel(call.stream, 0, *pointers, call.conv_scale, call.side_scale)

    return launch


def _add_shares(device: GpuDevice, problem: ConvolutionBase, shares: int) -> Kernel:
    w, (origin, strides) = problem.w, _flipped(problem)
    teams = 32 if shares > 64 else 8
    macros = {**common_macros([w]), "T": w.dtype, "TEAMS": teams, "WIDTH": THREADS // teams}
    axes = merged_axes(w.shape, [packed_strides(w.shape), strides])
    fields = [*axes_fields(axes), origin, shares, bool(problem.updated)]
    blocks = ceil_div(w.size, THREADS // teams)
    return _Kernel(device, "shares", "add_shares", macros, fields, "2Q", blocks)


def _filter_gradient(device: GpuDevice, tiling: Tiling) -> Launch:
    tile, layer, shares = tiling.tile, tiling.tile.layer, tiling.shares
    problem = layer.problem
    macros = {
        **_macros(tile),
        "WINDOW_DEPTH": layer.axes[0].window,
        "WINDOW_ROWS": layer.axes[1].window,
        "OVERHANGS": math.prod(tile.counts + tile.cells) > math.prod(problem.y.shape[2:]),
    }
    fields = [*_grid(tiling), *_image(problem.x), *_image(problem.y), *_filter(layer)]
    fields += [shares, bool(problem.updated)]
    shape = tiling.blocks, tiling.lanes * tiling.workers
    kernel = _Kernel(
        device, "tiles filter_gradient", "filter_gradient", macros, fields, "4Q", *shape
    )
    add_shares = _add_shares(device, problem, shares) if shares > 1 else None

    def enqueue(stream: Stream, addresses: Addresses) -> None:
        kernel(stream, *addresses)
        if add_shares:
            add_shares(stream, addresses[0], addresses[-1])

    return AddressLaunch(problem, enqueue)


def has_small_groups(problem: ConvolutionBase) -> bool:
    """Whether the groups' matrices are too thin for a matrix product to pay."""
    return problem.conv.groups > 1 and problem.w.shape[1] <= _SMALL_GROUP


def _has_medium_groups(problem: ConvolutionBase) -> bool:
    """Wider groups pay where no matrix unit applies, and a warp shares one group's filters."""
    filters, channels = problem.w.shape[0] // problem.conv.groups, problem.w.shape[1]
    is_medium = max(filters, channels) <= _MEDIUM_GROUP and problem.conv.groups > 1
    return is_medium and problem.dtype == float32 and Layer(problem).has_adjacent_columns


def _is_countable(problem: ConvolutionBase) -> bool:
    conv = problem.conv
    padded = padded_sizes(problem.x.shape[2:], conv.padding)
    return max(*conv.stride, *conv.dilation) <= _MAX_STEP and max(padded) <= _MAX_PADDED


def tiled_runner(device: GpuDevice, tiling: Tiling, name: str) -> Runner:
    layer = tiling.tile.layer
    shares = tiling.shares if layer.sums_filter and tiling.shares > 1 else 0
    return Runner(
        name,
        prepare=partial(_filter_gradient if layer.sums_filter else _convolve, device, tiling),
        scratch_bytes=shares * layer.problem.w.size * layer.sum_type.itemsize,
        handles=_HANDLES,
        deterministic=True,
    )


def depthwise_runners(device: GpuDevice, problem: ConvolutionBase) -> Iterator[Runner]:
    is_ours = (has_small_groups(problem) or _has_medium_groups(problem)) and _is_countable(problem)
    if is_ours and (tiling := choose_tiling(Layer(problem), device.multiprocessors)):
        yield tiled_runner(device, tiling, "depthwise")
