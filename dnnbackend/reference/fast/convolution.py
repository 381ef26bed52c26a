"""The fast convolution runners, and their order."""

from collections.abc import Iterator

import attrs
import numpy

from dnnbackend.config import Config
from dnnbackend.ops.convolution import ConvolutionProblem, filter_reach
from dnnbackend.planning.runner import Call, Runner, Trait
from dnnbackend.reference.fast import depthwise, gemm, winograd
from dnnbackend.reference.fast.depthwise import Depthwise
from dnnbackend.reference.fast.gemm import Gemm
from dnnbackend.reference.fast.shares import Algorithm, in_shares
from dnnbackend.reference.fast.tiles import by_channel
from dnnbackend.reference.fast.winograd import Winograd
from dnnbackend.reference.runners import host_runner
from dnnbackend.runtime.dtypes import Array

# With fewer channels or outputs than these, rearranging the problem costs more than it saves.
_FEWEST_CHANNELS = 16
_FEWEST_POSITIONS = 32

_Kernel = Gemm | Winograd | Depthwise


def _runner(problem: ConvolutionProblem, algorithm: Algorithm) -> Runner:
    x, w, y = (name if name in problem.operands else f"d{name}" for name in ("x", "w", "y"))
    grouped = problem.conv.groups, -1, *problem.w.shape[1:]

    def launch(call: Call) -> None:
        given = vars(call)
        filters = numpy.asarray(given[w]).reshape(grouped)
        scratch = numpy.asarray(call.scratch)
        algorithm.compute(scratch, by_channel(given[x]), filters, by_channel(given[y]))

    return host_runner(
        algorithm.name,
        launch,
        scratch_bytes=algorithm.scratch_bytes,
        traits=algorithm.traits,
        deterministic=algorithm.deterministic,
    )


def _as_forward(problem: ConvolutionProblem) -> ConvolutionProblem | None:
    """Without a stride, dx is a convolution of dy with the filters transposed and flipped."""
    conv, (filters, channels, *window) = problem.conv, problem.w.shape
    axes = zip(filter_reach(tuple(window), conv.dilation), conv.padding, strict=True)
    padding = tuple((reach - 1 - before, reach - 1 - after) for reach, (before, after) in axes)
    has_negative_padding = any(min(pair) < 0 for pair in padding)
    if max(conv.stride) > 1 or max(window) == 1 or has_negative_padding:
        return None
    return ConvolutionProblem(
        x=problem.y,
        w=problem.w.like((channels * conv.groups, filters // conv.groups, *window)),
        y=problem.x,
        conv=attrs.evolve(conv, padding=padding, flip_filter=not conv.flip_filter),
    )


def _with_non_finite_fallback(
    name: str, problem: ConvolutionProblem, fast: _Kernel, plain: _Kernel, *traits: Trait
) -> Algorithm:
    """`fast` spreads a NaN or an infinity too far, so `plain` recomputes a result that has one."""

    def compute(scratch: Array, x: Array, w: Array, y: Array) -> None:
        if problem.kind == "backward_data":
            fast.forward(scratch, y, w.swapaxes(1, 2), x)
        else:
            getattr(fast, problem.kind)(scratch, x, w, y)
        result = {"forward": y, "backward_data": x, "backward_filter": w}[problem.kind]
        if not (numpy.isfinite(result.min()) and numpy.isfinite(result.max())):
            getattr(plain, problem.kind)(scratch, x, w, y)

    return Algorithm(name, compute, max(fast.buffers.nbytes, plain.buffers.nbytes), traits)


def _depthwise(problem: ConvolutionProblem) -> Algorithm:
    plain = Depthwise(problem)
    if problem.kind == "backward_data" and (restated := _as_forward(problem)):
        return _with_non_finite_fallback("depthwise", problem, Depthwise(restated), plain)
    return Algorithm("depthwise", getattr(plain, problem.kind), plain.buffers.nbytes)


def _algorithms(problem: ConvolutionProblem) -> list[Algorithm]:
    """The algorithms that run the whole batch from the calling thread, best first."""

    def tiled(name: str, kernel: Gemm) -> Algorithm:
        return Algorithm(name, getattr(kernel, problem.kind), kernel.buffers.nbytes)

    plain = Gemm(problem, gemm.CACHED_TILE_BYTES)
    algorithms = [tiled("gemm", plain)]
    if len(plain.tiles) > 1:
        large = Gemm(problem, gemm.LARGE_TILE_BYTES)
        if len(large.tiles) < len(plain.tiles):
            algorithms.append(tiled("gemm_large_tiles", large))
    if depthwise.applies(problem):
        algorithms.insert(0 if depthwise.beats_gemm(problem) else 1, _depthwise(problem))

    filters, channels = problem.w.shape[0] // problem.conv.groups, problem.w.shape[1]
    positions = problem.y.size // problem.y.shape[1]
    if min(filters, channels) < _FEWEST_CHANNELS or positions < _FEWEST_POSITIONS:
        return algorithms
    restated = _as_forward(problem) if problem.kind == "backward_data" else problem
    if restated is None:
        return algorithms
    if problem.kind == "backward_data":
        forward = Gemm(restated, gemm.CACHED_TILE_BYTES)
        transposed = _with_non_finite_fallback("gemm_transposed", problem, forward, plain)
        # Transposing an element costs about as much as col2im's sum, and four times im2col's copy.
        is_faster = filters * (channels + positions / 4) < channels * positions
        # If dx is much larger than dy, much of the work would go into multiplying padding.
        has_little_padding = problem.x.size // problem.x.shape[1] <= 1.25 * positions
        algorithms.insert(0 if is_faster and has_little_padding else 1, transposed)
    # Winograd is not exact on integers, so it goes last: only find mode or `algorithm=` picks it.
    if winograd.applies(restated):
        fast, trait = Winograd(restated), Trait.WINOGRAD
        algorithms.append(_with_non_finite_fallback("winograd", problem, fast, plain, trait))
    return algorithms


def convolution_runners(problem: ConvolutionProblem, config: Config) -> Iterator[Runner]:
    shared = in_shares(problem, lambda share: _algorithms(share)[0], config)
    return (_runner(problem, each) for each in (shared, *_algorithms(problem)) if each)
