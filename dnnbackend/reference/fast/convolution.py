"""The fast convolution runners, and their order."""

from collections.abc import Callable, Iterator

import attrs
import numpy

from dnnbackend.ops.convolution import ConvolutionProblem, filter_reach
from dnnbackend.planning.runner import Call, Runner, Trait
from dnnbackend.reference.fast import gemm, winograd
from dnnbackend.reference.fast.gemm import Gemm
from dnnbackend.reference.fast.tiles import by_channel
from dnnbackend.reference.fast.winograd import Winograd
from dnnbackend.reference.runners import host_runner
from dnnbackend.runtime.dtypes import Array

# With fewer channels or outputs than these, rearranging the problem costs more than it saves.
_FEWEST_CHANNELS = 16
_FEWEST_POSITIONS = 32

Compute = Callable[[Array, Array, Array, Array], None]  # of scratch, x, w and y


def _runner(
    name: str, problem: ConvolutionProblem, compute: Compute, scratch_bytes: int, *traits: Trait
) -> Runner:
    x, w, y = (each if each in problem.operands else f"d{each}" for each in "xwy")
    grouped = problem.conv.groups, -1, *problem.w.shape[1:]

    def launch(call: Call) -> None:
        given = vars(call)
        filters = numpy.asarray(given[w]).reshape(grouped)
        compute(numpy.asarray(call.scratch), by_channel(given[x]), filters, by_channel(given[y]))

    return host_runner(name, launch, scratch_bytes=scratch_bytes, traits=traits)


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
) -> Runner:
    """Such a runner spreads a NaN or an infinity too far, and so leaves those cases to `plain`."""

    def compute(scratch: Array, x: Array, w: Array, y: Array) -> None:
        if problem.kind == "backward_data":
            way.forward(scratch, y, w.swapaxes(1, 2), x)
        else:
            getattr(way, problem.kind)(scratch, x, w, y)
        result = {"forward": y, "backward_data": x, "backward_filter": w}[problem.kind]
        if not (numpy.isfinite(result.min()) and numpy.isfinite(result.max())):
            getattr(plain, problem.kind)(scratch, x, w, y)

    return _runner(name, problem, compute, max(way.buffers.nbytes, plain.buffers.nbytes), *traits)


def convolution_runners(problem: ConvolutionProblem) -> Iterator[Runner]:
    def tiled(name: str, way: Gemm) -> Runner:
        return _runner(name, problem, getattr(way, problem.kind), way.buffers.nbytes)

    plain = Gemm(problem, gemm.CACHED_TILE_BYTES)
    runners = [tiled("gemm", plain)]
    if len(plain.tiles) > 1:
        large = Gemm(problem, gemm.LARGE_TILE_BYTES)
        if len(large.tiles) < len(plain.tiles):
            runners.append(tiled("gemm_large_tiles", large))

    filters, channels = problem.w.shape[0] // problem.conv.groups, problem.w.shape[1]
    positions = problem.y.size // problem.y.shape[1]
    if min(filters, channels) < _FEWEST_CHANNELS or positions < _FEWEST_POSITIONS:
        return iter(runners)
    restated = _as_forward(problem) if problem.kind == "backward_data" else problem
    if restated is None:
        return iter(runners)
    if problem.kind == "backward_data":
        way = Gemm(restated, gemm.CACHED_TILE_BYTES)
        # Transposing an element costs about as much as col2im's sum, and four times im2col's copy.
        pays = filters * (channels + positions / 4) < channels * positions
        pays &= problem.x.size // problem.x.shape[1] <= 1.25 * positions  # or it multiplies padding
        runners.insert(0 if pays else 1, _rearranged("gemm_transposed", problem, way, plain))
    # It is not exact on integers, so only timing or its name chooses it.
    if winograd.applies(restated):
        runners.append(_rearranged("winograd", problem, Winograd(restated), plain, Trait.WINOGRAD))
    return iter(runners)
