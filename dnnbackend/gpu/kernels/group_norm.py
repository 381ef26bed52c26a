"""Group norm by our own kernels, for any strides and type. They view x as `(N, groups, C, ...)`."""

from collections.abc import Iterator

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.moments import SAVE, SAVED, Sample, moments
from dnnbackend.gpu.kernels.norm import (
    FEW_BYTES,
    GRADIENT_MEANS,
    PARAMETER_TERMS,
    Norm,
    norm_runner,
    sums_of,
    with_statistics,
)
from dnnbackend.gpu.kernels.reduction import Operands, Reduction, over_axes
from dnnbackend.ops.group_norm import GroupNormProblem
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.dtypes import accumulator
from dnnbackend.runtime.spec import Layout, TensorSpec

_CHANNEL = Sample("channel_mean", "channel_residue", "channel_variance")
_SHORT_RUN_BYTES = 64  # shorter runs of a group waste much of what memory delivers


def _grouped(problem: GroupNormProblem, name: str, spec: TensorSpec) -> TensorSpec:
    rank = problem.x.rank
    if name in SAVED.split():
        return over_axes(spec, range(2, rank + 1))
    if name in problem.PARAMETERS:
        spec = over_axes(spec, [0, *range(2, rank)])
    (batch, channels, *sizes), (first, step, *steps) = spec.shape, spec.strides
    each = channels // problem.groups
    shape, strides = (batch, problem.groups, each, *sizes), (first, each * step, step, *steps)
    return TensorSpec(shape, spec.dtype, strides, spec.aligned)


class _ByChannel:
    """Sums each channel first, then the channels of each group, and writes in a pass of its own."""

    def __init__(self, norm: Norm) -> None:
        x = norm.specs["x"]
        self.norm, self.spatial = norm, range(3, x.rank)
        self.per_channel = over_axes(TensorSpec(x.shape[:3], accumulator(x.dtype)), self.spatial)

    def _pass(self, elements: Operands, results: Operands, spread: str) -> Reduction:
        return Reduction(
            elements=elements,
            results=results,
            axes=self.spatial,
            spread=spread,
            activation=self.norm.activation,
        )

    def forward(self) -> Iterator[Reduction]:
        norm, channels = self.norm, dict.fromkeys(attrs.astuple(_CHANNEL), self.per_channel)
        finish = """
            channel_mean = pivot + shift;
            channel_residue = isfinite(channel_mean) ? Sum(pivot) - channel_mean + shift : 0;
            channel_variance = biased;
        """
        elements, results = norm.operands("x"), Operands({}, channels)
        yield from moments(Reduction(elements=elements, results=results, finish=finish))
        groups = Reduction(
            elements=Operands(channels),
            results=norm.operands("", SAVED),
            finish=SAVE,
            constants={"epsilon": norm.problem.epsilon},
        )
        yield from moments(groups, _CHANNEL)
        if norm.problem.kind != "backward":
            results = norm.operands(f"{SAVED} scale offset")
            yield self._pass(
                norm.operands("x", "y"), results, norm.normalise + "y = activation(z);"
            )

    def backward(self) -> Iterator[Reduction]:
        norm, scaled = self.norm, " * scale" if self.norm.problem.scale else ""
        known = norm.operands(f"{SAVED} {norm.backward_parameters}").inputs
        terms = {f"{name}_part": term for name, term in PARAMETER_TERMS.items()}
        parts = dict.fromkeys(terms, self.per_channel)
        sums = sums_of(terms, norm.operands("x dy"), Operands(known, parts))
        yield attrs.evolve(
            sums, axes=self.spatial, setup=norm.differentiate, activation=norm.activation
        )
        saved = norm.specs["saved_inv_std"]
        means = dict.fromkeys(GRADIENT_MEANS.split(), TensorSpec(saved.shape, saved.dtype))
        yield Reduction(
            elements=Operands({**parts, **norm.operands("scale").inputs}),
            results=Operands({}, means),
            terms=[name + scaled for name in parts],
            finish="mean_product = sums[0] * portion; mean_dunit = sums[1] * portion;",
            constants={"portion": 1 / norm.problem.count},
        )
        results = Operands({**known, **means})
        yield self._pass(norm.operands("x dy", "dx"), results, norm.differentiate + norm.set_dx)
        yield from norm.summed_parts(self.per_channel)


def _has_short_runs(problem: GroupNormProblem) -> bool:
    x, each = problem.x, problem.x.shape[1] // problem.groups
    is_short = problem.groups > 1 and 1 < each < _SHORT_RUN_BYTES // x.dtype.itemsize
    return x.layout == Layout.CHANNELS_LAST and is_short and x.nbytes > FEW_BYTES


def _reductions(problem: GroupNormProblem) -> Iterator[Reduction]:
    specs = {name: _grouped(problem, name, spec) for name, spec in with_statistics(problem).items()}
    norm = Norm(problem, specs, range(2, problem.x.rank + 1), problem.activation)
    by_channel = _has_short_runs(problem)
    if problem.kind != "backward" or problem.lacks_statistics:
        yield from _ByChannel(norm).forward() if by_channel else norm.forward()
    if problem.kind == "backward":
        dx = norm.data_gradient()
        if by_channel or not dx.is_held:
            yield from _ByChannel(norm).backward()
        else:
            yield dx
            yield from norm.parameter_gradients()


def group_norm_runners(device: GpuDevice, problem: GroupNormProblem) -> Iterator[Runner]:
    yield norm_runner(device, problem, _reductions(problem))
