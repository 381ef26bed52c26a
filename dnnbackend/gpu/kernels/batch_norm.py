"""Batch norm by our own kernels: any strides and type, with a two-pass variance."""

from collections.abc import Mapping, Sequence

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.pointwise import pointwise
from dnnbackend.gpu.kernels.reduction import Reduction
from dnnbackend.gpu.kernels.source import runner
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.spec import TensorSpec

_SAVED = ("saved_mean", "saved_inv_std")


def over_batch(parameter: TensorSpec, data: TensorSpec) -> TensorSpec:
    """A parameter, shaped to broadcast over the data."""
    ones = (1,) * (data.rank - 1 - parameter.rank)
    shape, strides = parameter.shape + ones, parameter.strides + ones
    return TensorSpec(shape, parameter.dtype, strides, parameter.aligned)


class _Passes:
    """The launches that make up one problem."""

    def __init__(self, problem: BatchNormProblem) -> None:
        self.problem = problem
        self.uses_running = problem.kind == "inference" or problem.frozen
        self.computes_statistics = problem.kind == "training" or not (
            self.uses_running or problem.saved_mean
        )
        self.parameter = TensorSpec(problem.scale.shape, problem.scale.dtype)
        specs = {**dict.fromkeys(_SAVED, self.parameter), **problem.operands}
        self.specs = {
            name: over_batch(spec, problem.x) if name in problem.PARAMETERS else spec
            for name, spec in specs.items()
        }
        self.constants = {"epsilon": problem.epsilon, "share": 1 / problem.count}
        self.reductions = [*self._statistics(), *self._parameter_gradients()]

    def pick(self, names: str | Sequence[str]) -> Mapping[str, TensorSpec]:
        names = names.split() if isinstance(names, str) else names
        return {name: self.specs[name] for name in names if name in self.specs}

    def _statistics(self) -> list[Reduction]:
        if not self.computes_statistics:
            return []
        count, running = self.problem.count, self.problem.updated
        # Divide by the integer count, in double: the constant `share` could be only a float32.
        mean = Reduction(
            ["x"],
            "saved_mean = sums[0] / arguments.summed.count;",
            self.pick("saved_mean"),
            self.pick("x"),
        )
        update = """
            mean = (1 - factor) * mean + factor * saved_mean;
            variance = (1 - factor) * variance + factor * sums[0] * unbiased_share;
        """
        finish = "saved_inv_std = 1 / sqrt(sums[0] * share + epsilon);"
        if running:
            finish += update
        # Square in double: a square overflows float32 long before the normalised value does.
        spread = Reduction(
            ["double(x - saved_mean) * double(x - saved_mean)"],
            finish,
            self.pick(["saved_inv_std", *running]),
            self.pick(["x", "saved_mean", *running]),
            scalars=["factor"],
            constants={**self.constants, "unbiased_share": 1 / max(count - 1, 1)},
        )
        return [mean, spread]

    def _normalised(self) -> tuple[str, Mapping[str, TensorSpec]]:
        """Statements that define `z`, the activation's input, and the operands that they read."""
        if self.uses_running:
            names, centre, inverse = "mean variance", "mean", "rsqrt(variance + epsilon)"
        else:
            names, centre, inverse = " ".join(_SAVED), *_SAVED
        side = " + side_input" if self.problem.side_input else ""
        statements = f"""
            const Real centred = x - {centre}, inv_std = {inverse};
            const Real z = centred * (scale * inv_std) + offset{side};
        """
        return statements, self.pick(f"x scale offset side_input {names}")

    def _through_activation(self) -> tuple[str, Mapping[str, TensorSpec]]:
        """Like `_normalised`, and also defines `dz`, the gradient at the activation's input."""
        statements, inputs = self._normalised()
        dz = "dy * activation.slope(z)" if self.problem.activation else "dy"
        return f"{statements} const Real dz = {dz};", {**inputs, **self.pick("dy")}

    def _parameter_gradients(self) -> list[Reduction]:
        if self.problem.kind != "backward":
            return []
        setup, inputs = self._through_activation()
        terms, finish = ["dz * (centred * inv_std)", "dz"], "dscale = sums[0]; doffset = sums[1];"
        outputs, activation = self.pick("dscale doffset"), self.problem.activation
        return [Reduction(terms, finish, outputs, inputs, setup, (), self.constants, activation)]

    def last(self, device: GpuDevice) -> Launch:
        """The pointwise launch that follows the reductions, and writes y or dx."""
        problem = self.problem
        if problem.kind == "backward":
            body, inputs = self._through_activation()
            statistics = "0" if problem.frozen else "(doffset + centred * inv_std * dscale) * share"
            body += f"dx = scale * inv_std * (dz - {statistics});"
            if problem.dside:
                body += "dside = dz;"
            outputs, inputs = self.pick("dx dside"), {**inputs, **self.pick("dscale doffset")}
        else:
            body, inputs = self._normalised()
            body, outputs = body + "y = activation(z);", self.pick("y")
        return pointwise(device, body, outputs, inputs, (), self.constants, problem.activation)


def batch_norm_runner(device: GpuDevice, problem: BatchNormProblem) -> Runner:
    passes, regions = _Passes(problem), Regions()
    regions.add(max((each.scratch_bytes for each in passes.reductions), default=0))
    saves_in_scratch = passes.computes_statistics and problem.kind == "backward"
    saved = {name: regions.add(passes.parameter) for name in _SAVED if saves_in_scratch}

    def prepare() -> Launch:
        launches = [*(each.prepare(device) for each in passes.reductions), passes.last(device)]

        def launch(call: Call) -> None:
            vars(call).update((name, each.within(call.scratch)) for name, each in saved.items())
            for each in launches:
                each(call)

        return launch

    return runner(prepare, regions.nbytes)
