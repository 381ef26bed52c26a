"""Convolution in its three directions, through the graph API."""

from collections.abc import Iterator, Mapping

from dnnbackend.cuda.descriptor import Descriptor
from dnnbackend.cuda.enums import ConvolutionMode, Kind
from dnnbackend.cuda.graph import Graph
from dnnbackend.cuda.operands import scalar
from dnnbackend.cuda.selection import EngineSelector
from dnnbackend.ops.convolution import ConvolutionBase, ConvolutionProblem
from dnnbackend.ops.features import Feature
from dnnbackend.ops.problem import INDEX_LIMIT
from dnnbackend.ops.window import padded_sizes
from dnnbackend.planning.runner import Runner

# Features that we pass on to cuDNN. It proposes no engine for a combination that it lacks.
_GEOMETRY = frozenset(
    {
        Feature.PADDING,
        Feature.STRIDE,
        Feature.DILATION,
        Feature.GROUPS,
        Feature.FLIP,
        Feature.CHANNELS_LAST,
    }
)

# Each direction's operation kind, and how its attributes' names spell the direction.
_DIRECTIONS = {
    "forward": (Kind.OPERATION_CONVOLUTION_FORWARD, "FORWARD"),
    "backward_data": (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA, "BWD_DATA"),
    "backward_filter": (Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER, "BWD_FILTER"),
}


def is_supported(problem: ConvolutionBase, *options: Feature) -> bool:
    """Whether the problem can be given to cuDNN. `options` are further features to allow."""
    conv = problem.conv
    # The API takes 64-bit values, but its kernels index with 32 bits.
    counts = *conv.stride, *conv.dilation, *padded_sizes(problem.x.shape[2:], conv.padding)
    return (
        problem.kind in _DIRECTIONS
        and problem.x.rank > 3
        and problem.features <= _GEOMETRY.union(options)
        and max(counts) < INDEX_LIMIT
    )


def add_convolution(
    graph: Graph, problem: ConvolutionBase, tensors: Mapping[str, Descriptor]
) -> None:
    """Adds the operation. `tensors` has its operands by name; cuDNN infers groups from shapes."""
    conv, (kind, direction) = problem.conv, _DIRECTIONS[problem.kind]
    mode = ConvolutionMode.CONVOLUTION if conv.flip_filter else ConvolutionMode.CROSS_CORRELATION
    before, after = zip(*conv.padding, strict=True)
    attributes = {
        "ALPHA": scalar(1, problem.dtype),
        "BETA": scalar(Feature.ACCUMULATE in problem.features, problem.dtype),
        "CONV_DESC": graph.describe(
            Kind.CONVOLUTION,
            CONVOLUTION_COMP_TYPE=graph.compute_type,
            CONVOLUTION_CONV_MODE=mode,
            CONVOLUTION_SPATIAL_DIMS=len(conv.stride),
            CONVOLUTION_PRE_PADDINGS=before,
            CONVOLUTION_POST_PADDINGS=after,
            CONVOLUTION_DILATIONS=conv.dilation,
            CONVOLUTION_FILTER_STRIDES=conv.stride,
        ),
        **{name.upper(): tensor for name, tensor in tensors.items()},
    }
    prefix = f"OPERATION_CONVOLUTION_{direction}_"
    graph.add(kind, **{prefix + name: value for name, value in attributes.items()})


def _build(graph: Graph, problem: ConvolutionProblem, scales: Mapping[str, float]) -> None:
    tensors = {name: graph.operand(name) for name in problem.operands}
    add_convolution(graph, problem, tensors)


def runners(selector: EngineSelector, problem: ConvolutionProblem) -> Iterator[Runner]:
    # Backward engines accept asymmetric padding, and then write wrong values or out of bounds.
    # Forward engines accept int8 with an int32 result, and then write garbage.
    if not is_supported(
        problem, Feature.ASYMMETRIC if problem.kind == "forward" else Feature.ACCUMULATE
    ):
        return
    precompiled = selector.precompiled(_build, problem)
    if first := next(precompiled, None):
        yield from selector.favourite_compiled_at_run_time(_build, problem)
        yield first
        yield from precompiled
    else:
        yield from selector.compiled_at_run_time(_build, problem)
