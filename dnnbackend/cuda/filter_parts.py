"""A filter's gradient as the sum of float32 parts, which many blocks can compute at once."""

from types import SimpleNamespace

import attrs

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.gpu.kernels.reduction import Operands, Reduction
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.spec import TensorSpec


def summed(
    device: CudaDevice, problem: ConvolutionBase, parts: TensorSpec, total: TensorSpec, each: Runner
) -> Runner:
    """Makes a runner for dw from one that writes `parts` in its place.

    `total` describes dw, and `parts` has its axes after those that are summed.
    """
    dw = {"dw": total}
    finish, old = ("dw += sums[0];", dw) if problem.updated else ("dw = sums[0];", {})
    reduction = Reduction(
        elements=Operands({"parts": parts}),
        results=Operands(old, dw),
        terms=["parts"],
        finish=finish,
    )
    scratch = Regions()
    scratch.add(max(each.scratch_bytes, reduction.scratch_bytes))
    offset = scratch.add(parts).offset

    def prepare() -> Launch:
        multiply, add_up = each.prepared().launch, reduction.prepare(device)
        assert multiply is not None

        def launch(call: Call) -> None:
            given, place = vars(call), SimpleNamespace(pointer=call.scratch.pointer + offset)
            multiply(Call(**{**given, "dw": place}))
            add_up(Call(**given, parts=place))

        return launch

    return attrs.evolve(
        each, prepare=prepare, scratch_bytes=scratch.nbytes, handles=problem.features
    )
