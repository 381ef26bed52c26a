"""The one fusion that cuDNN has precompiled: convolution, side input, bias and ReLU."""

from collections.abc import Iterator, Mapping

from dnnbackend.cuda.convolution import add_convolution, is_supported
from dnnbackend.cuda.descriptor import Descriptor
from dnnbackend.cuda.enums import PointwiseMode
from dnnbackend.cuda.graph import Graph
from dnnbackend.cuda.operands import scalar
from dnnbackend.cuda.selection import EngineSelector
from dnnbackend.ops.activation import ActivationMode
from dnnbackend.ops.batch_norm import parameter_shape
from dnnbackend.ops.features import Feature
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.planning.runner import Runner

_OPTIONS = (
    Feature.ASYMMETRIC,
    Feature.BIAS,
    Feature.SIDE_INPUT,
    Feature.ACTIVATION,
    Feature.SCALED,
    Feature.IN_PLACE,
)
_ACTIVATIONS = ActivationMode.IDENTITY, ActivationMode.RELU


def _build(graph: Graph, problem: FusedConvolutionProblem, scales: Mapping[str, float]) -> None:
    """Adds the steps in the order that the engines match, with the scales on the first addition.

    cuDNN 9.19 proposes no engine if that is the bias addition. The core then lowers the problem.
    """
    assert problem.bias is not None

    def result(is_last: bool) -> Descriptor:
        return graph.operand("y") if is_last else graph.intermediate(problem.y.shape)

    def added(
        x: Descriptor, b: Descriptor, y: Descriptor, x_scale: float, b_scale: float
    ) -> Descriptor:
        graph.add_pointwise(
            PointwiseMode.ADD,
            x,
            y,
            OPERATION_POINTWISE_BDESC=b,
            OPERATION_POINTWISE_ALPHA1=scalar(x_scale, problem.dtype),
            OPERATION_POINTWISE_ALPHA2=scalar(b_scale, problem.dtype),
        )
        return y

    total, scale = result(False), scales.get("conv_scale", 1)
    add_convolution(graph, problem, {"x": graph.operand("x"), "w": graph.operand("w"), "y": total})
    if problem.side_input is not None:
        side, side_scale = graph.operand("side_input"), scales.get("side_scale", 1)
        total, scale = added(total, side, result(False), scale, side_scale), 1
    bias = graph.operand("bias", parameter_shape(problem.bias, problem.y))
    total = added(total, bias, result(not problem.activation), scale, 1)
    if problem.activation:
        graph.add_pointwise(PointwiseMode.RELU_FWD, total, result(True))


def runners(selector: EngineSelector, problem: FusedConvolutionProblem) -> Iterator[Runner]:
    """The precompiled engines. Other fusions have only a slow generic one, or run-time compiles."""
    matches = problem.bias is not None and problem.activation.mode in _ACTIVATIONS
    if matches and is_supported(problem, *_OPTIONS):
        yield from selector.precompiled(_build, problem)
