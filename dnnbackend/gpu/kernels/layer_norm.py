"""Layer norm and RMS norm by our own kernels, for any strides and type."""

from collections.abc import Iterator

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.moments import SAVED
from dnnbackend.gpu.kernels.norm import PARAMETER_TERMS, Norm, norm_runner, with_statistics
from dnnbackend.gpu.kernels.reduction import Reduction, over_axes
from dnnbackend.ops.layer_norm import LayerNormProblem
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.dtypes import accumulator
from dnnbackend.runtime.spec import TensorSpec

_SHORT_COLUMN_BYTES = 1024  # to read so few rows again is faster than to write the blocks' parts


def _backward(problem: LayerNormProblem, norm: Norm) -> Iterator[Reduction]:
    """Where a block holds whole rows, it tallies the parameters' gradients as it writes dx."""
    dx = norm.data_gradient()
    part = TensorSpec(problem.x.shape[problem.axis :], accumulator(problem.dtype))
    tally = " ".join(f"{name}_part = {PARAMETER_TERMS[name]};" for name in norm.gradients)
    tallies = {f"{name}_part": part for name in norm.gradients}
    both = attrs.evolve(dx, spread=dx.spread + tally, tallies=tallies)
    column_bytes = problem.x.nbytes // problem.count
    if both.is_held and column_bytes > _SHORT_COLUMN_BYTES:
        yield both
        yield from norm.summed_parts(TensorSpec((both.blocks, *part.shape), part.dtype))
    else:
        yield dx
        yield from norm.parameter_gradients()


def _reductions(problem: LayerNormProblem) -> Iterator[Reduction]:
    axes = range(problem.axis, problem.x.rank)
    specs = {
        name: over_axes(spec, axes) if name in SAVED.split() else spec
        for name, spec in with_statistics(problem).items()
    }
    norm = Norm(problem, specs, axes)
    if problem.kind != "backward" or problem.lacks_statistics:
        yield from norm.forward()
    if problem.kind == "backward":
        yield from _backward(problem, norm)


def layer_norm_runners(device: GpuDevice, problem: LayerNormProblem) -> Iterator[Runner]:
    yield norm_runner(device, problem, _reductions(problem))
