"""Elementwise arithmetic and its gradients, as statements for the pointwise kernel."""

from collections.abc import Iterator
from functools import partial

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.pointwise import pointwise
from dnnbackend.gpu.kernels.source import runner
from dnnbackend.ops.elementwise_backward import ElementwiseBackwardProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.tensor import NUMBER, WITH_ANY_ARITHMETIC, ElementwiseProblem
from dnnbackend.planning.runner import Runner

# p and q are the scaled operands. Each entry has the result, and then the gradients of p and q.
_SHARE = "(p == q ? dy / 2 : dy)"
_OPERATIONS = {
    "add": ("p + q", "dy", "dy"),
    "subtract": ("p - q", "dy", "-dy"),
    "multiply": ("p * q", "dy * q", "dy * p"),
    "divide": ("p / q", "dy / q", "-dy * (p / q / q)"),
    "min": ("smaller(p, q)", f"p > q ? 0 : {_SHARE}", f"q > p ? 0 : {_SHARE}"),
    "max": ("larger(p, q)", f"p < q ? 0 : {_SHARE}", f"q < p ? 0 : {_SHARE}"),
}


def _runner(device: GpuDevice, problem: Problem, results: dict[str, str]) -> Runner:
    outputs = dict(zip(problem.output_names, problem.outputs, strict=True))
    inputs = dict(zip(problem.input_names, problem.inputs, strict=True))
    scalars = [f"{name}_scale" if name in inputs else NUMBER for name in "ab"]
    p, q = (f"{name}_scale * {name}" if name in inputs else NUMBER for name in "ab")
    body = f"const Real p = {p}, q = {q}; " + " ".join(f"{n} = {results[n]};" for n in outputs)
    prepare = partial(pointwise, device, body, outputs, inputs, scalars)
    return runner(prepare, also_handles=WITH_ANY_ARITHMETIC)


def elementwise_runners(device: GpuDevice, problem: ElementwiseProblem) -> Iterator[Runner]:
    yield _runner(device, problem, {"y": _OPERATIONS[problem.operation][0]})


def elementwise_backward_runners(
    device: GpuDevice, problem: ElementwiseBackwardProblem
) -> Iterator[Runner]:
    if not problem.has_sums:  # a lowering sums what this kernel gives
        _, dp, dq = _OPERATIONS[problem.operation]
        yield _runner(device, problem, {"da": f"a_scale * ({dp})", "db": f"b_scale * ({dq})"})
