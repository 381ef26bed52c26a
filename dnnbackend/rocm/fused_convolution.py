"""Convolution with bias, batch norm and activation in one of MIOpen's fusion plans."""

from collections.abc import Iterator
from functools import partial

from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.batch_norm import parameter_shape
from dnnbackend.ops.features import Feature
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.planning.runner import Launch, Runner, Trait
from dnnbackend.rocm import variables
from dnnbackend.rocm.activation import Function, translate
from dnnbackend.rocm.batch_norm import describe_parameters
from dnnbackend.rocm.convolution import (
    GEOMETRY,
    describe_convolution,
    is_describable,
    refuse_if_rounded,
    tf32_traits,
)
from dnnbackend.rocm.fusion_plan import FusionPlan
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import KERNEL_TYPES, describe
from dnnbackend.runtime.dtypes import HALVES

_LETTERS = {Feature.BIAS: "b", Feature.BATCH_NORM: "n", Feature.ACTIVATION: "a"}
# No groups: the direct kernel accepts them, then ignores them and reads past the filter.
_HANDLES = GEOMETRY | {*_LETTERS, Feature.PER_ACTIVATION, Feature.CHANNELS_LAST}


def _compile(
    handle: Handle, problem: FusedConvolutionProblem, function: Function | None
) -> tuple[Launch, int]:
    specs = problem.x, problem.w, problem.y
    x, w, y = (describe(handle, spec.shape, spec.dtype, problem.layout) for spec in specs)
    plan = FusionPlan(handle, x, y)
    plan.convolve(describe_convolution(handle, problem), w)
    if problem.bias is not None:
        plan.add_bias(describe(handle, parameter_shape(problem.bias, problem.y), problem.dtype))
    if problem.scale is not None and problem.epsilon is not None:
        plan.normalise(*describe_parameters(handle, problem.scale, problem.y), problem.epsilon)
    if function is not None:
        plan.activate(function)
    return plan.compile(problem)


def runners(handle: Handle, problem: FusedConvolutionProblem) -> Iterator[Runner]:
    features = problem.features
    if problem.kind != "forward" or problem.x.rank != 4 or problem.dtype not in KERNEL_TYPES:
        return
    if not (features <= _HANDLES and is_describable(problem)):
        return
    steps = "".join(letter for feature, letter in _LETTERS.items() if feature in features)
    function = translate(problem.activation, problem.dtype)
    if not steps or (problem.activation and function is None):
        return
    refuse_if_rounded(handle, problem)
    # MIOpen does not say which kernel a plan uses, but only its direct kernel has batch norm.
    direct = Feature.BATCH_NORM in features
    traits = function.traits if function else []
    if direct and variables.searches_fusions():
        raise UnsupportedError(
            "MIOPEN_FIND_ENFORCE or MIOPEN_FIND_MODE_FUSION asks for a search, which overruns its "
            "own buffers where a convolution is followed by batch norm"
        )
    if not direct:
        traits += [Trait.WINOGRAD, *tf32_traits(handle, problem)]
        if problem.dtype in HALVES:
            traits.append(Trait.NARROW_SUMS)
    runner = partial(
        Runner,
        f"fusion_c{steps}",
        handles=_HANDLES,
        deterministic=direct or handle.is_repeatable,
        traits=traits,
    )

    def prepare() -> Runner:
        launch, scratch_bytes = _compile(handle, problem, function)
        return runner(launch, scratch_bytes=scratch_bytes)

    yield runner(prepare=prepare)
