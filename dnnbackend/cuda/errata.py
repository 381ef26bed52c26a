"""What engines do that their notes leave out. Seen with cuDNN 9.19 on Hopper."""

from dnnbackend.cuda.engines import Engine
from dnnbackend.cuda.enums import KnobType, NumericalNote
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.problem import Feature, Problem
from dnnbackend.planning.runner import Trait
from dnnbackend.runtime.dtypes import HALVES


def _overruns(engine: Engine, problem: Problem) -> bool:
    """Tensor cores take narrow groups in pairs, and write the last one's missing partner too."""
    if not isinstance(problem, ConvolutionBase):
        return False
    groups, (filters, channels, *_) = problem.conv.groups, problem.w.shape
    unpaired = groups > 1 and groups % 2 == 1 and min(channels, filters // groups) < 8
    return unpaired and NumericalNote.TENSOR_CORE in engine.numerical_notes


def is_faulty(engine: Engine, problem: Problem) -> bool:
    """Whether the engine must not be offered. Each method numbers its own engines."""
    if _overruns(engine, problem):
        return True
    match problem.signature.method, engine.index:
        # These round the partial sums of 16-bit data to 16 bits.
        case ("convolve_backward_data", 2) | ("convolve_backward_filter", 61 | 62):
            return problem.dtype in HALVES
        case "convolve_backward_filter", 47:
            return problem.dtype in HALVES and dict(engine.knobs).get(KnobType.SPLIT_K) != 1
        # Winograd without its note, and with 5x5 filters right to only two digits.
        case "convolve_backward_filter", 17:
            return True
        # A side input comes back changed in its eleventh bit.
        case "fused_convolve", 26:
            sound = problem.dtype in HALVES and Feature.CHANNELS_LAST in problem.features
            return Feature.SIDE_INPUT in problem.features and not sound
    return False


def deviations(engine: Engine, problem: Problem) -> frozenset[Trait]:
    """Tensor cores take several groups at once, and so carry a NaN from one into the others."""
    bundles = NumericalNote.TENSOR_CORE in engine.numerical_notes
    return frozenset({Trait.NON_FINITE} if bundles and Feature.GROUPS in problem.features else ())
