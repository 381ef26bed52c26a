"""The base of both GPU backends: the operations that our own kernels serve."""

from collections.abc import Iterable
from functools import partial

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.pointwise import pointwise
from dnnbackend.gpu.kernels.pooling import pooling
from dnnbackend.gpu.kernels.source import runner
from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.batch_norm import NORM_OPERANDS, BatchNormProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.tensor import ElementwiseProblem, FillProblem, TransformProblem
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.support import DnnSupport

_OPERATIONS = {
    "add": "a_scale * a + b_scale * b",
    "multiply": "(a_scale * a) * (b_scale * b)",
    "min": "smaller(a_scale * a, b_scale * b)",
    "max": "larger(a_scale * a, b_scale * b)",
}


def _over_batch(parameter: TensorSpec, data: TensorSpec) -> TensorSpec:
    """A parameter, shaped to broadcast over the data."""
    ones = (1,) * (data.rank - 1 - parameter.rank)
    shape, strides = parameter.shape + ones, parameter.strides + ones
    return TensorSpec(shape, parameter.dtype, strides, parameter.aligned)


class GpuSupport(DnnSupport):
    """A vendor's backend yields its library's runners before or after those from here."""

    device: GpuDevice

    def batch_norm_runners(self, problem: BatchNormProblem) -> Iterable[Runner]:
        inputs = {name: problem.operands[name] for name in problem.input_names}
        inputs |= {name: _over_batch(inputs[name], problem.x) for name in NORM_OPERANDS}
        side = "" if problem.side_input is None else " + side_input"
        body = f"y = activation((x - mean) * (scale * rsqrt(variance + epsilon)) + offset{side});"
        constants, y = {"epsilon": problem.epsilon}, {"y": problem.y}
        yield runner(
            partial(pointwise, self.device, body, y, inputs, (), constants, problem.activation)
        )

    def pooling_runners(self, problem: PoolingProblem) -> Iterable[Runner]:
        yield runner(partial(pooling, self.device, problem))

    def activation_runners(self, problem: ActivationProblem) -> Iterable[Runner]:
        operands = {"y": problem.y}, {"x": problem.x}
        body, activation = "y = activation(x);", problem.activation
        yield runner(partial(pointwise, self.device, body, *operands, activation=activation))

    def elementwise_runners(self, problem: ElementwiseProblem) -> Iterable[Runner]:
        operands = {"y": problem.y}, {"a": problem.a, "b": problem.b}
        body = f"y = {_OPERATIONS[problem.operation]};"
        yield runner(partial(pointwise, self.device, body, *operands, problem.SCALES))

    def transform_runners(self, problem: TransformProblem) -> Iterable[Runner]:
        operands = {"y": problem.y}, {"x": problem.x}
        yield runner(partial(pointwise, self.device, "y = scale * x;", *operands, ["scale"]))

    def fill_runners(self, problem: FillProblem) -> Iterable[Runner]:
        yield runner(partial(pointwise, self.device, "y = value;", {"y": problem.y}, {}, ["value"]))
