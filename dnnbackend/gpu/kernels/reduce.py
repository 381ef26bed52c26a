"""Sums, means, maxima and minima by our own kernels, for any strides and type."""

from collections.abc import Iterator, Mapping
from functools import partial

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.pointwise import pointwise
from dnnbackend.gpu.kernels.reduction import Operands, Reduction, over_axes, reductions_runner
from dnnbackend.gpu.kernels.source import runner
from dnnbackend.ops.reduce import ReduceOperation, ReduceProblem
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.spec import TensorSpec


def _forward(problem: ReduceProblem, specs: Mapping[str, TensorSpec]) -> Reduction:
    reduction = partial(
        Reduction, elements=Operands.among(specs, "x"), results=Operands.among(specs, "", "y")
    )
    if problem.selects:
        sign = "-" if problem.operation == ReduceOperation.MIN else ""
        return reduction(peak=f"{sign}x", finish=f"y = {sign}pivot;")
    is_mean = problem.operation == ReduceOperation.MEAN
    return reduction(terms=["x"], finish="y = sums[0] * share;" if is_mean else "y = sums[0];")


def _among_ties(specs: Mapping[str, TensorSpec]) -> Reduction:
    return Reduction(
        elements=Operands.among(specs, "x", "dx"),
        results=Operands.among(specs, "y dy"),
        variables=["portion"],
        setup="const Real chosen = x == y;",
        terms=["chosen"],
        finish="portion = dy / sums[0];",
        spread="dx = portion * chosen;",
    )


def reduce_runners(device: GpuDevice, problem: ReduceProblem) -> Iterator[Runner]:
    missing = () if problem.keepdims else problem.axes
    specs = {
        name: over_axes(spec, missing) if name in ("y", "dy") else spec
        for name, spec in problem.operands.items()
    }
    if problem.kind == "forward":
        yield reductions_runner(device, problem, [_forward(problem, specs)])
    elif problem.selects:
        yield reductions_runner(device, problem, [_among_ties(specs)])
    else:
        share = 1 / problem.count if problem.operation == ReduceOperation.MEAN else 1
        operands = {"dx": specs["dx"]}, {"dy": specs["dy"]}
        body = "dx = dy * share;"
        yield runner(partial(pointwise, device, body, *operands, constants={"share": share}))
