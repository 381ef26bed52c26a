"""Cross-entropy by our own kernels. A label is only ever compared, so it can index nothing."""

from collections.abc import Iterator

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.reduction import Operands, Reduction, over_axes, reductions_runner
from dnnbackend.gpu.kernels.softmax import REBASE_POWERS
from dnnbackend.ops.cross_entropy import CrossEntropyProblem
from dnnbackend.planning.runner import Runner

_IGNORED, _OUT_OF_RANGE = -1, -2  # no class has these positions


def _reduction(problem: CrossEntropyProblem) -> Reduction:
    specs = {
        name: over_axes(spec, [1]) if name in problem.PARAMETERS else spec
        for name, spec in problem.operands.items()
    }
    terms, rebase, finish = ["power"], REBASE_POWERS, "inverse = 1 / Real(sums[0]);"
    if problem.kind == "forward":
        terms.append("is_label ? logits : 0")
        finish += "const Real divisor = log(Real(sums[0])); loss = divisor - (sums[1] - pivot);"
        if problem.smoothing:  # otherwise a class may have the logit -inf
            terms += ["shifted", "1"]
            rebase += "if (sums[3]) sums[2] += sums[3] * drop;"
            finish += "loss = kept * loss + smoothing * (divisor - sums[2] * share);"
        finish += f"loss = label == {_IGNORED} ? 0 : weight * loss;"
    target = "(is_label ? kept + floor : floor)" if problem.smoothing else "is_label"
    return Reduction(
        elements=Operands.among(specs, "logits", "gradient"),
        results=Operands.among(specs, "labels dloss", "loss"),
        variables=["weight", "inverse"],
        indices=["label"],
        start=f"""
            const bool is_class = labels >= 0 && labels < arguments.count;
            const bool is_ignored = labels == int64({problem.ignore % 2**64}ull);
            label = is_ignored ? {_IGNORED} : is_class ? labels : {_OUT_OF_RANGE};
            weight = is_class ? {"dloss" if problem.dloss else 1} : infinity() - infinity();
        """,
        peak="logits",
        rebase=rebase,
        setup="""
            const Real shifted = logits - pivot, power = special::exponential(shifted);
            const bool is_label = position == label;
        """,
        terms=terms,
        finish=finish,
        spread=f"""
            gradient = (power * inverse - {target}) * weight;
            gradient = label == {_IGNORED} ? 0 : gradient;
        """,
        constants={
            "smoothing": problem.smoothing,
            "kept": 1 - problem.smoothing,
            "floor": problem.smoothing / problem.logits.shape[1],
        },
    )


def cross_entropy_runners(device: GpuDevice, problem: CrossEntropyProblem) -> Iterator[Runner]:
    yield reductions_runner(device, problem, [_reduction(problem)])
