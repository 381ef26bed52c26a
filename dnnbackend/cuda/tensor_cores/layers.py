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
_SHORT_FLOPS, _LONG_FLOPS, _VERY_LONG_FLOPS = 1 << 25, 1 << 32, 1 << 35
_SHALLOW, _DEEP = 128, 2048
_SECTOR, _LINE = 16, 64  # of the cache, in elements
_LARGE_W_BYTES = 16 << 20
_SMALL_WINDOW, _ONE_TILE = 9, 128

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
    problem, is_ragged = layer.problem, layer.depth % _LINE > 0
    if not isinstance(problem, LinearProblem) or Feature.STRIDED in problem.features:
        return False
    is_long = problem.flops >= _LONG_FLOPS
    if problem.activation:  # which costs it a second pass
        return is_long and is_ragged and layer.depth >= _DEEP
    is_deep = layer.depth >= (_DEEP // 2 if is_ragged else _DEEP)
    return (is_long and is_deep) or layer.w.nbytes > _LARGE_W_BYTES


def _suits_cudnn(layer: Layer) -> bool:
    """The copy engine is slow on scattered parts of the cache's sectors, and less so of its lines.

    cuDNN is slower still on most large windows over parts of sectors.
    """
    problem = layer.problem
    if Feature.STRIDE not in problem.features:
        return False
    if layer.channels % _SECTOR == 0:
        return layer.channels % _LINE > 0 and problem.flops >= _VERY_LONG_FLOPS
    return problem.flops >= _LONG_FLOPS and (
        layer.taps <= _SMALL_WINDOW or layer.channels < _SECTOR
    )


def _is_fastest(device: CudaDevice, layer: Layer) -> bool:
    """Whether ours rank before cuBLASLt, cuDNN and the lowerings."""
    has_rows = layer.x is not None and layer.x.strides[1] == 1
    is_short = has_rows and layer.problem.flops <= _SHORT_FLOPS
    if not pipelined.can_run(device, layer):
        return is_short
    if layer.prologue.activation.mode not in layer_times.CHEAP_ACTIVATIONS:
        return layer.columns <= _ONE_TILE  # each tile across repeats the prologue
    if not is_in_pieces(layer.y):  # only enough products hide the slow stores
        return is_short or layer.depth >= min(_SHALLOW, 2 * layer.columns)
    return not (_suits_cublas(layer) or _suits_cudnn(layer))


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
