"""Engine faults that cuDNN's notes do not declare, seen with 9.19.0 on an H100 and an H200.

Another version or GPU may number its engines differently. There, rules that need no engine index
exclude the same faults.
"""

from collections.abc import Iterator

from dnnbackend.cuda.engines import Engine
from dnnbackend.cuda.enums import KnobType, NumericalNote
from dnnbackend.cuda.handle import Handle
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.features import Feature
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Runner, Trait
from dnnbackend.runtime.dtypes import HALVES

_SURVEYED = {((9, 19), 90)}  # cuDNN's version, and the GPU's compute capability


def is_surveyed(handle: Handle) -> bool:
    """Whether the engine indices below were checked on this cuDNN version and kind of GPU."""
    return (handle.cudnn.version[:2], handle.device.capability) in _SURVEYED


def needs_cross_check(handle: Handle, problem: Problem, runner: Runner) -> bool:
    """Whether to check an engine against im2col before using it.

    Undeclared rounding was seen only in gradient engines. Winograd and FFT declare theirs.
    """
    is_exact = {Trait.WINOGRAD, Trait.FFT}.isdisjoint(runner.traits)
    return problem.kind != "forward" and is_exact and not is_surveyed(handle)


def _overruns(engine: Engine, problem: Problem) -> bool:
    """Whether the engine writes out of bounds.

    Tensor cores process narrow groups in pairs. With an odd number of groups, they also write the
    last group's missing partner.
    """
    if not isinstance(problem, ConvolutionBase):
        return False
    groups, (filters, channels, *_) = problem.conv.groups, problem.w.shape
    unpaired = groups > 1 and groups % 2 == 1 and min(channels, filters // groups) < 8
    return unpaired and NumericalNote.TENSOR_CORE in engine.numerical_notes


def is_faulty(handle: Handle, engine: Engine, problem: Problem) -> bool:
    """Whether the engine must not be offered. Engine indices are specific to each operation."""
    if _overruns(engine, problem):
        return True
    match problem.op.name, engine.index:
        # These round the partial sums of 16-bit data to 16 bits.
        case ("convolve_backward_data", 2) | ("convolve_backward_filter", 61 | 62):
            return problem.dtype in HALVES
        case "convolve_backward_filter", 47:
            return problem.dtype in HALVES and dict(engine.knobs).get(KnobType.SPLIT_K) != 1
        # Winograd's transforms for a window over 3 x 3 leave only two digits right.
        case "convolve_backward_filter", 17:
            return max(problem.operands["dw"].shape[2:]) > 3
        # Changes the side input in its eleventh bit.
        case "fused_convolve", index if index == 26 or not is_surveyed(handle):
            sound = problem.dtype in HALVES and Feature.CHANNELS_LAST in problem.features
            return Feature.SIDE_INPUT in problem.features and not sound
    return False


def uses_atomics(problem: Problem) -> bool:
    """Whether every engine adds in no fixed order, although its notes do not say so."""
    return problem.op.name == "attention_backward"


def undeclared_traits(handle: Handle, engine: Engine, problem: Problem) -> Iterator[Trait]:
    """The traits that the engine's notes leave out."""
    # Tensor cores take several groups at once, and so spread a NaN among them.
    if NumericalNote.TENSOR_CORE in engine.numerical_notes and Feature.GROUPS in problem.features:
        yield Trait.NON_FINITE
    if is_surveyed(handle) and (problem.op.name, engine.index) == ("convolve_backward_filter", 17):
        yield Trait.WINOGRAD
