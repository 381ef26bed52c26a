"""Softmax by our own kernels, for any strides and type."""

from collections.abc import Iterator

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.reduction import Operands, Reduction, reductions_runner
from dnnbackend.ops.softmax import SoftmaxProblem
from dnnbackend.planning.runner import Runner

REBASE_POWERS = "sums[0] *= special::exponential(drop);"


def _forward(problem: SoftmaxProblem) -> Reduction:
    return Reduction(
        elements=Operands.among(problem.operands, "x", "y"),
        axes=[problem.axis],
        variables=["total"],
        peak="x",
        rebase=REBASE_POWERS,
        setup="const Real shifted = x - pivot, power = special::exponential(shifted);",
        terms=["power"],
        finish="total = log(Real(sums[0]));" if problem.log else "total = 1 / Real(sums[0]);",
        spread="y = shifted - total;" if problem.log else "y = power * total;",
    )


def _backward(problem: SoftmaxProblem) -> Reduction:
    dx = "dy - special::exponential(y) * total" if problem.log else "y * (dy - total)"
    return Reduction(
        elements=Operands.among(problem.operands, "dy y", "dx"),
        axes=[problem.axis],
        variables=["total"],
        terms=["dy" if problem.log else "dy * y"],
        finish="total = sums[0];",
        spread=f"dx = {dx};",
    )


def softmax_runners(device: GpuDevice, problem: SoftmaxProblem) -> Iterator[Runner]:
    reduction = _backward(problem) if problem.kind == "backward" else _forward(problem)
    yield reductions_runner(device, problem, [reduction])
