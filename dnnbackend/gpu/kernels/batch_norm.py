"""Batch norm by our own kernels, for any strides and type."""

from collections.abc import Iterator

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.moments import SAVE, SAVED, wide_moments
from dnnbackend.gpu.kernels.reduction import Operands, Reduction, over_axes, reductions_runner
from dnnbackend.ops.batch_norm import BatchNormProblem, parameter_dtype
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.spec import TensorSpec

_UPDATE_RUNNING = """
    mean = (1 - factor) * mean + factor * saved_mean;
    variance = (1 - factor) * variance + factor * biased * correction;
"""
_USE_RUNNING = "saved_mean = mean; saved_inv_std = rsqrt(variance + epsilon);"


def over_batch(parameter: TensorSpec, data: TensorSpec) -> TensorSpec:
    """A parameter, shaped to broadcast over the data."""
    return over_axes(parameter, range(parameter.rank, data.rank - 1))


class _Passes:
    """The reductions that make up one problem."""

    def __init__(self, problem: BatchNormProblem) -> None:
        self.problem = problem
        self.recomputes = problem.kind == "backward" and not (problem.frozen or problem.saved_mean)
        parameter = TensorSpec(problem.scale.shape, parameter_dtype(problem.dtype))
        specs = {**dict.fromkeys(SAVED.split(), parameter), **problem.operands}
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

    def _operands(self, inputs: str, outputs: str = "") -> Operands:
        return Operands.among(self.specs, inputs, outputs)

    def _statistics(self) -> Iterator[Reduction]:
        """Finds the mean and variance, and in training goes on to write y."""
        problem = self.problem
        running, count = " ".join(problem.updated), problem.count
        statistics = Reduction(
            elements=self._operands("x"),
            results=self._operands(f"scale offset {running}", f"{SAVED} {running}"),
            finish=SAVE + (_UPDATE_RUNNING if running else ""),
            scalars=["factor"],
            constants={"epsilon": problem.epsilon, "correction": count / max(count - 1, 1)},
            activation=problem.activation,
        )
        if problem.kind == "training":
            elements, spread = self._operands("x side_input", "y"), "y = activation(z);"
            statistics = attrs.evolve(statistics, elements=elements, spread=self.normalise + spread)
        return wide_moments(statistics)

    def _inference(self) -> Reduction:
        return Reduction(
            elements=self._operands("x side_input", "y"),
            results=self._operands("scale offset mean variance"),
            variables=SAVED.split(),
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
                f"scale offset {'mean variance' if frozen else SAVED}", "dscale doffset"
            ),
            variables=["mean_dz", "mean_product", *(SAVED.split() if frozen else ())],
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
    return reductions_runner(device, problem, _Passes(problem))
