"""Batch norm by our own kernels, for any strides and type."""

from collections.abc import Iterator, Mapping

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.reduction import Operands, Reduction
from dnnbackend.gpu.kernels.source import runner
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.runtime.dtypes import float64
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.spec import TensorSpec

_SAVED = "saved_mean saved_inv_std"

_FINISH_STATISTICS = """
    const double shift = sums[0] * share, difference = sums[1] * share - shift * shift;
    const double biased = difference < 0 ? 0 : difference;
    saved_mean = centre + shift;
    saved_inv_std = rsqrt(biased + epsilon);
"""
_UPDATE_RUNNING = """
    mean = (1 - factor) * mean + factor * saved_mean;
    variance = (1 - factor) * variance + factor * biased * correction;
"""
_USE_RUNNING = "saved_mean = mean; saved_inv_std = rsqrt(variance + epsilon);"


def over_batch(parameter: TensorSpec, data: TensorSpec) -> TensorSpec:
    """A parameter, shaped to broadcast over the data."""
    ones = (1,) * (data.rank - 1 - parameter.rank)
    shape, strides = parameter.shape + ones, parameter.strides + ones
    return TensorSpec(shape, parameter.dtype, strides, parameter.aligned)


class _Passes:
    """The reductions that make up one problem."""

    def __init__(self, problem: BatchNormProblem) -> None:
        self.problem = problem
        self.recomputes = problem.kind == "backward" and not (problem.frozen or problem.saved_mean)
        self.parameter = TensorSpec(problem.scale.shape, problem.scale.dtype)
        specs = {**dict.fromkeys(_SAVED.split(), self.parameter), **problem.operands}
        self.specs = {
            name: over_batch(spec, problem.x) if name in problem.PARAMETERS else spec
            for name, spec in specs.items()
        }
        side = " + side_input" if problem.side_input else ""
        self.normalise = f"""
            const Real centred = x - saved_mean;
            const Real z = centred * (scale * saved_inv_std) + offset{side};
        """

    def __iter__(self) -> Iterator[Reduction]:
        if self.problem.kind == "training" or self.recomputes:
            yield from self._statistics()
        if self.problem.kind != "training":
            yield self._backward() if self.problem.kind == "backward" else self._inference()

    def _pick(self, names: str) -> Mapping[str, TensorSpec]:
        return {name: self.specs[name] for name in names.split() if name in self.specs}

    def _operands(self, inputs: str, outputs: str = "") -> Operands:
        """Those of the named operands that the problem has."""
        return Operands(self._pick(inputs), self._pick(outputs))

    def _statistics(self) -> Iterator[Reduction]:
        """Finds the mean and variance in one read, and in training goes on to write y.

        The moments are taken about one of the values, so that a large mean does not cancel them.
        They are in double, which has the range for any square of a float32, and the digits for
        when that value is an outlier. float64 has no digits to spare, so its mean is found first.
        """
        problem, start, known = self.problem, "centre = isfinite(first) ? first : 0;", ""
        if problem.dtype == float64:
            start, known = "centre = saved_mean;", "saved_mean"
            yield Reduction(
                elements=self._operands("x"),
                results=self._operands("", known),
                terms=["x"],
                finish="saved_mean = sums[0] * share;",
            )
        running, count = " ".join(problem.updated), problem.count
        statistics = Reduction(
            elements=self._operands("x"),
            results=self._operands(f"{known} scale offset {running}", f"{_SAVED} {running}"),
            variables=["centre"],
            start=start,
            setup="const double deviation = double(x) - centre;",
            terms=["deviation", "deviation * deviation"],
            wide=True,
            finish=_FINISH_STATISTICS + (_UPDATE_RUNNING if running else ""),
            scalars=["factor"],
            constants={"epsilon": problem.epsilon, "correction": count / max(count - 1, 1)},
            activation=problem.activation,
        )
        if problem.kind == "training":
            elements, spread = self._operands("x side_input", "y"), "y = activation(z);"
            statistics = attrs.evolve(statistics, elements=elements, spread=self.normalise + spread)
        yield statistics

    def _inference(self) -> Reduction:
        return Reduction(
            elements=self._operands("x side_input", "y"),
            results=self._operands("scale offset mean variance"),
            variables=_SAVED.split(),
            start=_USE_RUNNING,
            spread=self.normalise + "y = activation(z);",
            constants={"epsilon": self.problem.epsilon},
            activation=self.problem.activation,
        )

    def _backward(self) -> Reduction:
        problem, frozen = self.problem, self.problem.frozen
        dz = "dy * activation.slope(z)" if problem.activation else "dy"
        through_statistics = "" if frozen else "- mean_dz - unit * mean_product"
        return Reduction(
            elements=self._operands("x dy side_input", "dx dside"),
            results=self._operands(
                f"scale offset {'mean variance' if frozen else _SAVED}", "dscale doffset"
            ),
            variables=["mean_dz", "mean_product", *(_SAVED.split() if frozen else ())],
            start=_USE_RUNNING if frozen else "",
            setup=f"{self.normalise} const Real unit = centred * saved_inv_std, dz = {dz};",
            terms=["dz * unit", "dz"],
            finish="""
                dscale = sums[0]; mean_product = sums[0] * share;
                doffset = sums[1]; mean_dz = sums[1] * share;
            """,
            spread=f"""
                dx = scale * saved_inv_std * (dz {through_statistics});
                {"dside = dz;" if problem.dside else ""}
            """,
            constants={"epsilon": problem.epsilon},
            activation=problem.activation,
        )


def batch_norm_runner(device: GpuDevice, problem: BatchNormProblem) -> Runner:
    passes, regions = _Passes(problem), Regions()
    reductions = list(passes)
    regions.add(max(each.scratch_bytes for each in reductions))
    saved = {name: regions.add(passes.parameter) for name in _SAVED.split() if passes.recomputes}

    def prepare() -> Launch:
        launches = [each.prepare(device) for each in reductions]

        def launch(call: Call) -> None:
            vars(call).update((name, each.within(call.scratch)) for name, each in saved.items())
            for each in launches:
                each(call)

        return launch

    return runner(prepare, regions.nbytes)
