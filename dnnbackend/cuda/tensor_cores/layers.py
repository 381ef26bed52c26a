"""Offers our kernels for a linear layer or a dense convolution, by a model of their time."""

from collections.abc import Callable, Iterator
from functools import partial

from dnnbackend.cuda.device import AMPERE, CudaDevice
from dnnbackend.cuda.tensor_cores import direct, layer_times, pipelined
from dnnbackend.cuda.tensor_cores.layer import HANDLES, Layer, as_layer, is_in_pieces
from dnnbackend.cuda.tensor_cores.schedule import Tile, schedule
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.ops.linear import LinearProblem
from dnnbackend.ops.prologue import PrologueProblem
from dnnbackend.planning.runner import Launch, Runner

_OFFERED = 2
_FEW_RESULTS = 1 << 18  # with more, the direct kernel's blocks are too small
_SHORT_FLOPS, _LONG_FLOPS = 1 << 25, 1 << 32
_DEEP = 2048
_LINE = 64  # the elements in a line of the cache
_LARGE_W_BYTES = 16 << 20
_FEW_CHANNELS, _ONE_TILE = 16, 128

_InPatches = partial(Tile, in_patches=True)
_PIPELINED = (
    *(Tile(64, columns) for columns in (16, 32, 64, 96, 128)),
    *(Tile(64, columns, splits=splits) for columns in (32, 64) for splits in (2, 4, 8)),
    Tile(64, 16, splits=8),
    Tile(64, 96, splits=2),
    Tile(128, 64, members=2, splits=4),
    *(Tile(128, columns, members=2) for columns in (64, 96, 128, 192, 256)),
    Tile(192, 192, members=3),
    *(Tile(64, columns, teams=4) for columns in (16, 32, 64, 96)),
    *(Tile(64, columns, teams=3) for columns in (128, 192)),
    *(Tile(128, columns, teams=2) for columns in (32, 64, 128)),
    Tile(192, 96, teams=2),
    Tile(128, 128, teams=2, members=2),
    *(_InPatches(64, columns, splits=splits) for columns in (16, 32) for splits in (1, 2)),
    _InPatches(64, 32, splits=4),
    *(_InPatches(128, 32, members=2, splits=splits) for splits in (1, 2)),
    *(_InPatches(128, 64, members=2, splits=splits) for splits in (1, 2)),
    *(_InPatches(64, columns, teams=3) for columns in (16, 32, 64)),
)
_DIRECT = (
    *(direct.Tile(16, 8, warps, at_once) for warps, at_once in ((1, 1), (4, 1), (4, 2), (8, 4))),
    direct.Tile(16, 16, 2, 1),
)


def _choices(device: CudaDevice, layer: Layer) -> Iterator[tuple[float, str, Callable[[], Launch]]]:
    if pipelined.can_run(device, layer):
        for tile in _PIPELINED:
            if planned := schedule(device, layer, tile):
                time = layer_times.of_pipelined(device, planned)
                yield time, tile.name, partial(pipelined.prepare, device, planned)
    is_small = layer.rows * layer.columns <= _FEW_RESULTS
    if layer.x and is_small and not isinstance(layer.problem, PrologueProblem):
        for each in _DIRECT:
            time = layer_times.of_direct(device, layer, each)
            yield time, each.name, partial(direct.prepare, device, layer, each)


def _suits_cublas(layer: Layer) -> bool:
    """Its blocks share their loads, which pays most where rows straddle the cache's lines."""
    problem, deep = layer.problem, _DEEP // 2 if layer.depth % _LINE else _DEEP
    is_one_call = (
        isinstance(problem, LinearProblem)
        and problem.features.isdisjoint([Feature.ACTIVATION, Feature.STRIDED])
        and is_in_pieces(layer.y)
    )
    is_long = layer.depth >= deep and problem.flops >= _LONG_FLOPS
    return is_one_call and (is_long or layer.w.nbytes > _LARGE_W_BYTES)


def _is_fastest(device: CudaDevice, layer: Layer) -> bool:
    """Whether ours rank before cuBLASLt, cuDNN and the lowerings."""
    problem = layer.problem
    if not pipelined.can_run(device, layer):
        return problem.flops <= _SHORT_FLOPS and layer.x is not None and layer.x.strides[1] == 1
    if layer.prologue.activation.mode not in layer_times.CHEAP_ACTIVATIONS:
        return layer.columns <= _ONE_TILE  # each tile across repeats the prologue
    if layer.x is None and layer.channels < _FEW_CHANNELS and Feature.STRIDE in problem.features:
        return problem.flops < _LONG_FLOPS  # each step loads many short rows
    return not _suits_cublas(layer)


def runners(device: CudaDevice, problem: LinearProblem | ConvolutionBase) -> Iterator[Runner]:
    """To rank first. Where a vendor's library is faster, they are marked as last resorts."""
    if device.capability < AMPERE or (layer := as_layer(problem)) is None:
        return
    for _, name, prepare in sorted(_choices(device, layer), key=lambda each: each[0])[:_OFFERED]:
        yield Runner(
            name,
            prepare=prepare,
            handles=HANDLES,
            deterministic=True,
            last_resort=not _is_fastest(device, layer),
        )
