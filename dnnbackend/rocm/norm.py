"""MIOpen's layer, RMS and group norms. They are beta interfaces, which a build may lack."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from dnnbackend.binding import Owned
from dnnbackend.gpu.arguments import queried_size
from dnnbackend.ops.features import Feature
from dnnbackend.ops.group_norm import GroupNormProblem
from dnnbackend.ops.layer_norm import RMS, LayerNormProblem
from dnnbackend.ops.norm import NORM_OFFSET, NORM_SCALE
from dnnbackend.planning.runner import Call, Runner, Trait
from dnnbackend.rocm.api import NormMode
from dnnbackend.rocm.batch_norm import blocks_are_idle
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import KERNEL_TYPES, as_4d, describe, describe_array
from dnnbackend.runtime.dtypes import float32

Norm = LayerNormProblem | GroupNormProblem

_HANDLES = frozenset({NORM_SCALE, NORM_OFFSET, RMS})
_LAST_AXIS = 3
_MAX_ROWS = 2**22 - 1  # a block of up to 1,024 threads for each, in a grid of under 2**32
_BLOCK = 256  # threads, in the kernel for the parameters' gradients


def _function(problem: Norm) -> str:
    if isinstance(problem, GroupNormProblem):
        name = "GroupNorm"
    else:
        name = "T5LayerNorm" if problem.rms else "LayerNorm"
    return f"miopen{name}{'Backward' if problem.kind == 'backward' else 'Forward'}"


def _rows(problem: Norm) -> int:
    """How many sets of statistics there are. Each gets a block."""
    return math.prod(problem.statistics_shape)


def _mode(problem: Norm) -> NormMode:
    """Despite its name, MIOpen's "elementwise affine" mode is the one without parameters."""
    if problem.is_centred:
        return NormMode.WEIGHT_BIAS if problem.scale else NormMode.ELEMENTWISE_AFFINE
    return NormMode.WEIGHT_BIAS_T5 if problem.scale else NormMode.ELEMENTWISE_AFFINE_T5


def _descriptors(handle: Handle, problem: Norm) -> dict[str, Owned]:
    """For each operand. MIOpen wants one even for an operand that is absent."""
    rows = _rows(problem)
    if isinstance(problem, GroupNormProblem):
        shape, parameter_size = as_4d(problem.x.shape), problem.x.shape[1]
    else:
        # With these axes every build runs the same kernel, and never Composable Kernel's.
        shape, parameter_size = (rows, 1, 1, problem.count), problem.count
    parameter, saved = (describe_array(handle, (n,), problem.dtype) for n in (parameter_size, rows))
    return {
        **dict.fromkeys(["x", "y", "dy", "dx"], describe(handle, shape, problem.dtype)),
        **dict.fromkeys(["scale", "offset", "dscale", "doffset"], parameter),
        **dict.fromkeys(["saved_mean", "saved_inv_std"], saved),
    }


def _arguments(problem: Norm) -> tuple[str, tuple[Any, ...], str]:
    """The function's inputs, settings and outputs, in the order that it takes them."""
    if isinstance(problem, GroupNormProblem):
        return "x scale offset", (problem.groups, problem.epsilon), "y saved_mean saved_inv_std"
    if problem.kind == "backward" and problem.rms:
        return "dy x scale saved_inv_std", (), "dx dscale"
    if problem.kind == "backward":
        return "dy x scale saved_mean saved_inv_std", (_LAST_AXIS,), "dx dscale doffset"
    if problem.rms:
        return "x scale", (problem.epsilon,), "y saved_inv_std"
    return "x scale offset", (problem.epsilon, _LAST_AXIS), "y saved_mean saved_inv_std"


def _traits(problem: Norm) -> list[Trait]:
    if problem.is_centred:
        return [Trait.ONE_PASS_VARIANCE]  # the backward pass subtracts the mean from a sum too
    return [Trait.OVERFLOW] if problem.dtype == float32 else []


def _runner(handle: Handle, problem: Norm) -> Runner:
    name, mode, descriptors = _function(problem), _mode(problem), _descriptors(handle, problem)
    function, (read, settings, written) = getattr(handle.miopen, name), _arguments(problem)
    inputs, outputs = read.split(), written.split()
    is_backward, size = problem.kind == "backward", 0
    if is_backward:
        query = getattr(handle.miopen, f"miopenGet{name.removeprefix('miopen')}WorkspaceSize")
        before, after = ([descriptors[each] for each in side] for side in (inputs, outputs))
        with handle.planning():
            size = queried_size(query, handle, mode, *before, *settings, *after)

    def tensors(call: Call, names: list[str]) -> Iterator[Any]:
        for each in names:
            yield descriptors[each]
            yield getattr(call, each).pointer if each in problem.operands else None

    def enqueue(call: Call) -> None:
        workspace = (call.scratch.pointer, size) if is_backward else ()
        operands = *tensors(call, inputs), *settings, *tensors(call, outputs)
        function(handle, mode, *workspace, *operands)

    return Runner(
        "miopen",
        prepare=partial(handle.warmed_up, problem, enqueue, size),
        scratch_bytes=size,
        handles=_HANDLES,
        deterministic=True,
        traits=_traits(problem),
    )


def _is_accepted(problem: Norm) -> bool:
    # The statistics have the type of the data, and ours are never narrower than float32.
    types = KERNEL_TYPES if problem.kind == "forward" else [float32]
    takes_offset = problem.is_centred and problem.scale is not None
    if problem.dtype not in types or problem.lacks_statistics:
        return False
    if isinstance(problem, GroupNormProblem):
        batch, channels = problem.x.shape[:2]
        if batch * problem.groups < 32 or channels // problem.groups >= 64:
            return False  # its only solver declines, and MIOpen prints an error
    return takes_offset == (problem.offset is not None)


def _is_faulty(problem: Norm) -> bool:
    # The threads of a last, partial block take the wrong columns, and leave theirs unwritten.
    skips_columns = problem.dscale and problem.count > _BLOCK and problem.count % _BLOCK
    # RMS norm's forward pass reads a scale in either mode.
    reads_null = not problem.is_centred and problem.kind != "backward" and not problem.scale
    is_large = Feature.LARGE in problem.features or _rows(problem) > _MAX_ROWS
    return bool(skips_columns) or reads_null or is_large


def runners(handle: Handle, problem: Norm) -> Iterator[Runner]:
    if not (handle.miopen.has(_function(problem)) and _is_accepted(problem)):
        return
    if not (_is_faulty(problem) or blocks_are_idle(_rows(problem), problem.count)):
        yield _runner(handle, problem)
