"""Recurrent networks through cuDNN's v8 API."""

from collections.abc import Callable, Iterator
from functools import partial

from dnnbackend.cuda.enums import MathType, RnnAlgorithm
from dnnbackend.cuda.handle import Handle
from dnnbackend.cuda.rnn import persistent
from dnnbackend.cuda.rnn.network import Network
from dnnbackend.gpu.rnn import VendorRnn, rnn_runner
from dnnbackend.ops.features import Feature
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnCell
from dnnbackend.planning.runner import Runner, Trait
from dnnbackend.runtime.dtypes import HALVES, float16, float32

_HANDLES = frozenset({Feature.BIDIRECTIONAL, Feature.SKIP_INPUT, Feature.PROJECTION})


def runners(handle: Handle, problem: RnnProblem) -> Iterator[Runner]:
    def runner(name: str, vendor: Callable[..., VendorRnn], math: MathType) -> Runner:
        # cuDNN's default for float32 is TF32.
        traits = [Trait.TF32] if math == MathType.DEFAULT else []
        if problem.rnn.cell == RnnCell.RELU and problem.kind != "inference":
            traits.append(Trait.NON_FINITE)  # its slope at NaN is a number
        build = partial(vendor, handle, problem, math)
        return rnn_runner(
            handle.device, problem, name, build, _HANDLES, deterministic=True, traits=traits
        )

    math = MathType.TENSOR_OP if problem.dtype in HALVES else MathType.FMA
    choices = [runner("standard", Network, math)]
    if problem.dtype == float32:
        choices.insert(0, runner("standard_tf32", Network, MathType.DEFAULT))
    # The persistent algorithms gain nothing in bfloat16, and their tanh is too coarse for float32.
    if problem.dtype == float16:
        across_chip = partial(persistent.Persistent, algorithm=RnnAlgorithm.PERSIST_STATIC)
        rank = 0 if persistent.beats_standard(problem) else 1
        choices.insert(rank, runner("persistent", across_chip, math))
        if persistent.fits_one_block(problem):
            small = partial(persistent.Persistent, algorithm=RnnAlgorithm.PERSIST_STATIC_SMALL_H)
            choices.insert(0, runner("persistent_small", small, math))
    return iter(choices)
