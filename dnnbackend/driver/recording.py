"""The `log_commands` setting: a line on standard error for each call."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from dnnbackend.driver.command import Job
from dnnbackend.driver.lengths import unless_full
from dnnbackend.driver.printing import format_command
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import RnnProblem

NO_COMMAND = "has no MIOpenDriver command"

_Call = TypeVar("_Call")


def _job(problem: Problem, call: Any) -> Job:
    if isinstance(problem, RnnProblem):
        return Job(problem, unless_full(tuple(call.lengths.tolist()), problem.x.shape[0]))
    if isinstance(problem, CtcProblem):
        lengths, labels = call.targets.input_lengths.tolist(), call.targets.label_lengths.tolist()
        return Job(problem, unless_full(tuple(lengths), problem.logits.shape[0]), tuple(labels))
    return Job(problem)


@functools.lru_cache(1024)
def _line(job: Job) -> str:
    try:
        return f"dnnbackend: {format_command(job)}\n"
    except UnsupportedError as error:
        return f"dnnbackend: {job.problem.signature.method} {NO_COMMAND} # {error}\n"


def recorded(problem: Problem, launch: Callable[[_Call], None]) -> Callable[[_Call], None]:
    """The line comes first, so that a call which crashes the process is in the log."""

    def record_and_launch(call: _Call) -> None:
        sys.stderr.write(_line(_job(problem, call)))  # one write keeps threads' lines whole
        launch(call)

    return record_and_launch
