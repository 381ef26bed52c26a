"""The reductions that layer norm and group norm share."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.moments import SAVE, SAVED, moments
from dnnbackend.gpu.kernels.reduction import Operands, Reduction, reductions_runner
from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.ops.norm import NormProblem
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.dtypes import accumulator
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.views import broadcast_strides

FEW_BYTES = 1 << 20  # with no more, launches take longer than the data
GRADIENT_MEANS = "mean_product mean_dunit"
# What each parameter's gradient sums.
PARAMETER_TERMS = {"dscale": "dz * unit", "doffset": "dz"}


def with_statistics(problem: NormProblem) -> dict[str, TensorSpec]:
    """The operands, and the statistics even if they are only temporaries."""
    saved = TensorSpec(problem.statistics_shape, accumulator(problem.dtype))
    names = SAVED.split() if problem.is_centred else ["saved_inv_std"]
    return {**dict.fromkeys(names, saved), **problem.operands}


def _innermost_axis(spec: TensorSpec) -> int:
    steps = [abs(step) or math.inf for step in broadcast_strides(spec, spec.shape)]
    return steps.index(min(steps))


def norm_runner(device: GpuDevice, problem: NormProblem, steps: Iterable[Reduction]) -> Runner:
    """Where much data lies in different orders, a copy through shared memory is faster first."""
    data = Operands.among(problem.operands, "x y dy dx").inputs.values()
    is_crossed = len(set(map(_innermost_axis, data))) > 1 and problem.x.nbytes > FEW_BYTES
    return attrs.evolve(reductions_runner(device, problem, steps), last_resort=is_crossed)


def sums_of(terms: Mapping[str, str], elements: Operands, results: Operands) -> Reduction:
    """Sets each of the results' outputs to the sum of its term."""
    return Reduction(
        elements=elements,
        results=results,
        terms=[terms[name] for name in results.outputs],
        finish=" ".join(f"{name} = sums[{at}];" for at, name in enumerate(results.outputs)),
    )


@attrs.frozen
class Norm:
    """A problem whose `specs` all broadcast to that of x. The statistics are over `axes`."""

    problem: NormProblem
    specs: Mapping[str, TensorSpec]
    axes: Sequence[int]
    activation: Activation = IDENTITY

    def operands(self, inputs: str, outputs: str = "") -> Operands:
        return Operands.among(self.specs, inputs, outputs)

    @property
    def gradients(self) -> Mapping[str, TensorSpec]:
        """Those of the parameters."""
        return self.operands("", "dscale doffset").outputs

    @property
    def normalise(self) -> str:
        """Statements that define `unit`, and `z`, which the activation takes."""
        problem = self.problem
        # The gradient of a plain norm does not depend on the offset, so it is never loaded.
        needs_offset = problem.offset and (problem.kind != "backward" or self.activation)
        return f"""
            const Real unit = {"(x - saved_mean)" if problem.is_centred else "x"} * saved_inv_std;
            const Real z = unit {"* scale" * bool(problem.scale)} {"+ offset" * bool(needs_offset)};
        """

    @property
    def differentiate(self) -> str:
        """Statements that also define `dz` and `dunit`."""
        dz = "dy * activation.slope(z)" if self.activation else "dy"
        dunit = "dz * scale" if self.problem.scale else "dz"
        return f"{self.normalise} const Real dz = {dz}, dunit = {dunit};"

    @property
    def backward_parameters(self) -> str:
        return "scale offset" if self.activation else "scale"

    @property
    def set_dx(self) -> str:
        through_mean = "- mean_dunit" if self.problem.is_centred else ""
        return f"dx = saved_inv_std * (dunit {through_mean} - unit * mean_product);"

    def _parameters(self) -> tuple[str, str]:
        """Those that vary among the elements of one statistic, and those to load once for it."""
        is_steady = all(
            broadcast_strides(spec, self.specs["x"].shape)[axis] == 0
            for spec in self.operands("scale offset").inputs.values()
            for axis in self.axes
        )
        return ("", "scale offset") if is_steady else ("scale offset", "")

    def forward(self) -> Iterator[Reduction]:
        """Finds the statistics. Unless that is for a backward pass, it goes on to write y."""
        problem = self.problem
        saved = self.operands("", SAVED)
        reduction = Reduction(
            elements=self.operands("x"),
            results=saved,
            axes=self.axes,
            constants={"epsilon": problem.epsilon},
        )
        if problem.kind != "backward":
            varying, steady = self._parameters()
            is_training = problem.kind == "training"
            reduction = attrs.evolve(
                reduction,
                elements=self.operands(f"x {varying}", "y"),
                results=self.operands(steady, SAVED if is_training else ""),
                variables=[] if is_training else list(saved.outputs),
                spread=self.normalise + "y = activation(z);",
                activation=self.activation,
            )
        if problem.is_centred:
            yield from moments(attrs.evolve(reduction, finish=SAVE))
        else:
            finish = "saved_inv_std = rsqrt(sums[0] * share + epsilon);"
            yield attrs.evolve(reduction, terms=["x * x"], finish=finish)

    def data_gradient(self) -> Reduction:
        terms = ["dunit * unit", "dunit"] if self.problem.is_centred else ["dunit * unit"]
        means = GRADIENT_MEANS.split()[: len(terms)]
        return Reduction(
            elements=self.operands(f"x dy {self.backward_parameters}", "dx"),
            results=self.operands(SAVED),
            variables=means,
            setup=self.differentiate,
            terms=terms,
            finish=" ".join(f"{name} = sums[{at}] * share;" for at, name in enumerate(means)),
            spread=self.set_dx,
            activation=self.activation,
        )

    def parameter_gradients(self) -> Iterator[Reduction]:
        """Reads the data again, for any gradients of parameters."""
        if self.gradients:
            results = self.operands(self.backward_parameters, "dscale doffset")
            sums = sums_of(PARAMETER_TERMS, self.operands(f"x dy {SAVED}"), results)
            yield attrs.evolve(sums, setup=self.differentiate, activation=self.activation)

    def summed_parts(self, parts: TensorSpec) -> Iterator[Reduction]:
        """Sums the temporaries `dscale_part` and `doffset_part`, for any parameters."""
        if self.gradients:
            names = {name: f"{name}_part" for name in self.gradients}
            elements = Operands(dict.fromkeys(names.values(), parts))
            yield sums_of(names, elements, Operands({}, self.gradients))
