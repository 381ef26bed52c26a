"""The `log_commands` setting: a line on standard error for each call."""

import functools
import sys

from dnnbackend.driver.command import Job
from dnnbackend.driver.lengths import unless_full
from dnnbackend.driver.printing import format_command
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.planning.runner import Call, Launch

NO_COMMAND = "has no MIOpenDriver command"


def _job(problem: Problem, call: Call) -> Job:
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
        return f"dnnbackend: {job.problem.op.name} {NO_COMMAND} # {error}\n"


def recorded(problem: Problem, launch: Launch) -> Launch:
    """Logs before it launches, so that a call which crashes the process is in the log."""

    def record_and_launch(call: Call) -> None:
        sys.stderr.write(_line(_job(problem, call)))  # one write keeps threads' lines whole
        launch(call)

    return record_and_launch
