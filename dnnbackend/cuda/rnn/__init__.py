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

    def ranked(math: MathType, suffix: str = "", *, may_persist: bool) -> list[Runner]:
        choices = [runner(f"standard{suffix}", Network, math)]
        if may_persist and problem.dtype == float16:
            is_faster = persistent.beats_standard(problem, handle.device.multiprocessors)
            choices.insert(0 if is_faster else 1, runner("persistent", persistent.Persistent, math))
        if may_persist and persistent.fits_one_block(problem):
            small = partial(persistent.Persistent, algorithm=RnnAlgorithm.PERSIST_STATIC_SMALL_H)
            is_first = len(choices) == 1 or persistent.one_block_is_fastest(problem)
            choices.insert(0 if is_first else 1, runner(f"persistent_small{suffix}", small, math))
        return choices

    # The persistent algorithms gain nothing in bfloat16, and their tanh is good to five digits.
    if problem.dtype == float32:
        yield from ranked(MathType.DEFAULT, "_tf32", may_persist=True)
    math = MathType.TENSOR_OP if problem.dtype in HALVES else MathType.FMA
    yield from ranked(math, may_persist=problem.dtype == float16)
