"""Recurrent networks through cuDNN's v8 API."""

from collections.abc import Callable, Iterator
from functools import partial

from dnnbackend.cuda.enums import MathType
from dnnbackend.cuda.handle import Handle
from dnnbackend.cuda.rnn.network import Network
from dnnbackend.cuda.rnn.persistent import Persistent
from dnnbackend.gpu.rnn import VendorRnn, rnn_runner
from dnnbackend.ops.features import Feature
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnCell
from dnnbackend.planning.runner import Runner, Trait
from dnnbackend.runtime.dtypes import HALVES, float16, float32

_HANDLES = frozenset({Feature.BIDIRECTIONAL, Feature.SKIP_INPUT, Feature.PROJECTION})
_LARGEST_PERSISTENT_BATCH = 128  # at twice this, the standard algorithm is faster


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
    # The persistent algorithm gains nothing in bfloat16, and its tanh is too coarse for float32.
    if problem.dtype == float16:
        is_faster = problem.x.shape[1] <= _LARGEST_PERSISTENT_BATCH
        choices.insert(0 if is_faster else 1, runner("persistent", Persistent, math))
    return iter(choices)
