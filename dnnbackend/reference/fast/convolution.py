"""The fast convolution runners, and their order."""

from collections.abc import Iterator

import attrs
import numpy

from dnnbackend.config import Config
from dnnbackend.ops.convolution import ConvolutionProblem, filter_reach
from dnnbackend.planning.runner import Call, Runner, Trait
from dnnbackend.reference.fast import gemm, winograd
from dnnbackend.reference.fast.gemm import Gemm
from dnnbackend.reference.fast.shares import Way, in_shares
from dnnbackend.reference.fast.tiles import by_channel
from dnnbackend.reference.fast.winograd import Winograd
from dnnbackend.reference.runners import host_runner
from dnnbackend.runtime.dtypes import Array

# With fewer channels or outputs than these, rearranging the problem costs more than it saves.
_FEWEST_CHANNELS = 16
_FEWEST_POSITIONS = 32


def _runner(problem: ConvolutionProblem, way: Way) -> Runner:
    x, w, y = (each if each in problem.operands else f"d{each}" for each in "xwy")
    grouped = problem.conv.groups, -1, *problem.w.shape[1:]

    def launch(call: Call) -> None:
        given = vars(call)
        filters = numpy.asarray(given[w]).reshape(grouped)
        scratch = numpy.asarray(call.scratch)
        way.compute(scratch, by_channel(given[x]), filters, by_channel(given[y]))

    return host_runner(
        way.name,
        launch,
        scratch_bytes=way.scratch_bytes,
        traits=way.traits,
        deterministic=way.deterministic,
    )


def _as_forward(problem: ConvolutionProblem) -> ConvolutionProblem | None:
    """Without a stride, dx is a convolution of dy with the filters transposed and flipped."""
    conv, (filters, channels, *window) = problem.conv, problem.w.shape
    axes = zip(filter_reach(tuple(window), conv.dilation), conv.padding, strict=True)
    padding = tuple((reach - 1 - before, reach - 1 - after) for reach, (before, after) in axes)
    if max(conv.stride) > 1 or max(window) == 1 or min(map(min, padding)) < 0:
        return None
    return ConvolutionProblem(
        x=problem.y,
        w=problem.w.like((channels * conv.groups, filters // conv.groups, *window)),
        y=problem.x,
        conv=attrs.evolve(conv, padding=padding, flip_filter=not conv.flip_filter),
    )


def _rearranged(
    name: str, problem: ConvolutionProblem, way: Gemm | Winograd, plain: Gemm, *traits: Trait
) -> Way:
    """Such a way spreads a NaN or an infinity too far, and so leaves those cases to `plain`."""

    def compute(scratch: Array, x: Array, w: Array, y: Array) -> None:
        if problem.kind == "backward_data":
            way.forward(scratch, y, w.swapaxes(1, 2), x)
        else:
            getattr(way, problem.kind)(scratch, x, w, y)
        result = {"forward": y, "backward_data": x, "backward_filter": w}[problem.kind]
        if not (numpy.isfinite(result.min()) and numpy.isfinite(result.max())):
            getattr(plain, problem.kind)(scratch, x, w, y)

    return Way(name, compute, max(way.buffers.nbytes, plain.buffers.nbytes), traits)


def _ways(problem: ConvolutionProblem) -> list[Way]:
    def tiled(name: str, way: Gemm) -> Way:
        return Way(name, getattr(way, problem.kind), way.buffers.nbytes)

    plain = Gemm(problem, gemm.CACHED_TILE_BYTES)
    ways = [tiled("gemm", plain)]
    if len(plain.tiles) > 1:
        large = Gemm(problem, gemm.LARGE_TILE_BYTES)
        if len(large.tiles) < len(plain.tiles):
            ways.append(tiled("gemm_large_tiles", large))

    filters, channels = problem.w.shape[0] // problem.conv.groups, problem.w.shape[1]
    positions = problem.y.size // problem.y.shape[1]
    if min(filters, channels) < _FEWEST_CHANNELS or positions < _FEWEST_POSITIONS:
        return ways
    restated = _as_forward(problem) if problem.kind == "backward_data" else problem
    if restated is None:
        return ways
    if problem.kind == "backward_data":
        way = Gemm(restated, gemm.CACHED_TILE_BYTES)
        # Transposing an element costs about as much as col2im's sum, and four times im2col's copy.
        pays = filters * (channels + positions / 4) < channels * positions
        pays &= problem.x.size // problem.x.shape[1] <= 1.25 * positions  # or it multiplies padding
        ways.insert(0 if pays else 1, _rearranged("gemm_transposed", problem, way, plain))
    # It is not exact on integers, so only timing or its name chooses it.
    if winograd.applies(restated):
        ways.append(_rearranged("winograd", problem, Winograd(restated), plain, Trait.WINOGRAD))
    return ways


def convolution_runners(problem: ConvolutionProblem, config: Config) -> Iterator[Runner]:
    shared = in_shares(problem, lambda share: _ways(share)[0], config)
    return (_runner(problem, way) for way in (shared, *_ways(problem)) if way)
