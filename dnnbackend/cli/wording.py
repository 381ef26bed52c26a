"""Formats jobs and measurements as text."""

import re

from dnnbackend.cli.measure import Measurement
from dnnbackend.cli.terminal import duration, figure, size
from dnnbackend.driver import Job, format_command
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.spec import Layout, TensorSpec


def _tensor(spec: TensorSpec) -> str:
    sizes = "x".join(map(str, spec.shape))
    if spec.is_packed():
        return sizes
    return f"{sizes} ({'channels last' if spec.is_packed(Layout.CHANNELS_LAST) else 'strided'})"


def shapes(problem: Problem) -> str:
    inputs, outputs = (
        ", ".join(f"{name} {_tensor(problem.operands[name])}" for name in names)
        for names in (problem.input_names, problem.output_names)
    )
    return f"{problem.op.name} in {problem.dtype}: {inputs} -> {outputs}"


def label(job: Job) -> str:
    """The command that runs only this job, or its shapes if there is none, as for a bias pass."""
    try:
        printed = format_command(job)
    except UnsupportedError:
        return shapes(job.problem)
    # The forward half of `pool -F 0` also keeps indices, which `-F 1` does not.
    remark = f" # as {job.problem.op.name}" if printed.differences else ""
    return " ".join(printed.words) + remark


def abridged(command: str) -> str:
    """Shortens a command's long lists of lengths, to fit in a table or a chart."""
    return re.sub(r"((?:[0-9]+,){4})(?:[0-9]+,){4,}[0-9]+", r"\1...", command)


MEASUREMENT_HEADS = ("algorithm", "scratch", "kernel", "wall", "GFLOP/s", "GB/s", "result")


def measurement_cells(problem: Problem, measured: Measurement) -> list[str]:
    result = str(measured.status) if measured.is_good else measured.status.upper()
    if measured.error_ratio is not None:
        result += f" (error {measured.error_ratio:.0%} of its bound)"
    return [
        measured.algorithm or "-",
        "-" if measured.scratch_bytes is None else size(measured.scratch_bytes),
        *(duration(s) if s else "-" for s in (measured.kernel_seconds, measured.wall_seconds)),
        *(figure(rate) if rate else "-" for rate in measured.rates(problem)),
        result,
    ]
