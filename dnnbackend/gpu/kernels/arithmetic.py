"""Elementwise arithmetic, its gradients and chains, as statements for the pointwise kernel."""

from collections.abc import Iterator
from functools import partial

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.pointwise import Statements, pointwise
from dnnbackend.gpu.kernels.source import runner
from dnnbackend.gpu.kernels.walks import Job
from dnnbackend.ops.activation import Activation
from dnnbackend.ops.chain import COPY, INVERSE_ROOT, ChainProblem, Formula, Link
from dnnbackend.ops.elementwise_backward import ElementwiseBackwardProblem
from dnnbackend.ops.features import WITH_ANY_TYPE
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.tensor import NUMBER, WITH_ANY_ARITHMETIC, ElementwiseProblem
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.runtime.dtypes import HALVES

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
_FUNCTIONS = {COPY: "p", INVERSE_ROOT: "rsqrt(p)"}
_NARROW = {dtype.name for dtype in HALVES}
_SMALL_POWERS = {2: "{base} * {base}", 3: "{base} * {base} * {base}"}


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


def _expression(link: Link) -> str:
    """In terms of p and q."""
    if not isinstance(function := link.function, Activation):
        return _FUNCTIONS.get(function) or _OPERATIONS[function][0]
    alpha, beta, gamma = function.alpha, function.beta, function.gamma
    if function.mode == "power" and gamma in _SMALL_POWERS and link.rounding != "float64":
        return _SMALL_POWERS[int(gamma)].format(base=f"(Real({alpha}) + Real({beta}) * p)")
    return f"Activation(Activation::{function.mode.name}, {{{alpha}, {beta}, {gamma}}})(p)"


def _statements(formula: Formula) -> Statements:
    lines, used = [], {name for link in formula.links for name in link.arguments}
    for at, link in enumerate(formula.links):
        arguments = ", ".join(map(" = ".join, zip("pq", link.arguments, strict=False)))
        value = _expression(link)
        if link.rounding and f"v{at}" in used:  # or else its store rounds it
            value = f"rounded<{link.rounding}>({value})"
        lines.append(f"Real v{at}; {{ const Real {arguments}; v{at} = {value}; }}")
    lines += [f"y{at} = {value};" for at, value in enumerate(formula.outputs)]
    activated = {link.rounding for link in formula.links if isinstance(link.function, Activation)}
    macros = {
        "REAL": formula.accumulator,
        "NARROW_DATA": bool(activated) and activated <= _NARROW,
    }
    return Statements(
        " ".join(lines),
        [f"y{at}" for at in range(len(formula.outputs))],
        [f"x{at}" for at in range(len(formula.inputs))],
        [f"n{at}" for at in range(formula.numbers)],
        macros=macros,
    )


def _chain(device: GpuDevice, problem: ChainProblem) -> Launch:
    statements, count = _statements(problem.formula), problem.formula.numbers
    members = [problem.names_of(at) for at in range(problem.members)]
    jobs = [Job.of([problem.operands[name] for name in names]) for names in members]

    def values(call: Call, at: int) -> list[float]:
        addresses = [getattr(call, name).pointer for name in members[at]]
        return [*addresses, *call.numbers[at * count : (at + 1) * count]]

    if len(jobs) == 1:
        kernel = statements.for_one(device, jobs[0], activates=True)
        return lambda call: kernel(call.stream, *values(call, 0))
    launch = statements.for_many(device, jobs)
    return lambda call: launch(call.stream, [values(call, at) for at in range(len(jobs))])


def chain_runners(device: GpuDevice, problem: ChainProblem) -> Iterator[Runner]:
    yield runner(partial(_chain, device, problem), also_handles=[*WITH_ANY_TYPE, problem.FAMILY])
