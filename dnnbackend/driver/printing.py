"""Formats a problem as a MIOpenDriver command."""

from typing import Any

import attrs

from dnnbackend.driver import (
    activation,
    batch_norm,
    convolution,
    ctc,
    fusion,
    lrn,
    norm,
    pooling,
    reduce,
    rnn,
    softmax,
)
from dnnbackend.driver.command import Job
from dnnbackend.driver.flags import Family, Values
from dnnbackend.driver.parsing import PROGRAM, parse_command
from dnnbackend.errors import InvalidArgumentError, UnsupportedError
from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.group_norm import GroupNormProblem
from dnnbackend.ops.layer_norm import LayerNormProblem
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.reduce import ReduceProblem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.softmax import SoftmaxProblem

DIFFERS = " # differs in "


@attrs.frozen
class Printed:
    """The result of `format_command`. `str()` gives the whole command line.

    Attributes:
        words: The operation's name and its flags, without the program's name.
        differences: The fields of the problem that the flags cannot express. If there are none,
            the command is exact. Otherwise `str()` lists them in a trailing comment.
    """

    words: tuple[str, ...]
    differences: tuple[str, ...]

    def __str__(self) -> str:
        text = " ".join((PROGRAM, *self.words))
        return text + DIFFERS + ", ".join(self.differences) if self.differences else text


def _values(job: Job) -> tuple[Family, Values]:
    match problem := job.problem:
        case ConvolutionProblem():
            return convolution.CONV, convolution.write(problem)
        case BatchNormProblem() if problem.kind != "inference" or not problem.activation:
            return batch_norm.BNORM, batch_norm.write(problem)
        case FusedConvolutionProblem() | BatchNormProblem():
            return fusion.CBA_INFER, fusion.write(problem)
        case PoolingProblem():
            return pooling.POOL, pooling.write(problem)
        case LrnProblem():
            return lrn.LRN, lrn.write(problem)
        case ActivationProblem():
            return activation.ACTIV, activation.write(problem)
        case RnnProblem():
            return rnn.write(problem, job)
        case CtcProblem():
            return ctc.CTC, ctc.write(problem, job)
        case SoftmaxProblem():
            return softmax.SOFTMAX, softmax.write(problem)
        case LayerNormProblem(rms=True):
            return norm.RMS_NORM, norm.write_rms_norm(problem)
        case LayerNormProblem():
            return norm.LAYER_NORM, norm.write_layer_norm(problem)
        case GroupNormProblem():
            return norm.GROUP_NORM, norm.write_group_norm(problem)
        case ReduceProblem():
            return reduce.REDUCE, reduce.write(problem)
    raise UnsupportedError("MIOpenDriver has no such operation")


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _words(job: Job) -> list[str]:
    family, values = _values(job)
    dtype = job.problem.dtype
    words = [base for base, each in family.bases.items() if each == dtype][:1]
    if not words:
        raise UnsupportedError(f"MIOpenDriver has no {next(iter(family.bases))} in {dtype}")
    for flag in family.flags:
        value = values.get(flag.long)
        if value is not None and (flag.always_printed or value != family.defaults[flag.long]):
            words += flag.printed_name, _text(value)
    return words


def _differences(problem: Problem, parsed: Problem) -> tuple[str, ...]:
    names = attrs.fields_dict(type(problem)).keys() - {"origin"}  # internal to a backend
    return tuple(sorted(name for name in names if getattr(problem, name) != getattr(parsed, name)))


def format_command(subject: Problem | Job) -> Printed:
    """Formats a problem as the closest MIOpenDriver command.

    Args:
        subject: A problem, or a `Job`, which adds sequence lengths and a dropout seed.

    Returns:
        The command, and the fields of the problem that it cannot express.

    Raises:
        UnsupportedError: MIOpenDriver lacks the operation or its dtype, the problem is empty, or
            no command has operands of the same size.
    """
    job = subject if isinstance(subject, Job) else Job(subject)
    problem = job.problem
    if problem.is_empty:
        raise UnsupportedError("MIOpenDriver has no empty problems")
    words = _words(job)
    # Find the differences by parsing the command again, so there is no list of rules to maintain.
    try:
        [parsed] = (each.problem for each in parse_command(words).jobs)
    except InvalidArgumentError as error:
        raise UnsupportedError(f"MIOpenDriver cannot express it: {error}") from None
    differences = _differences(problem, parsed)
    shared = problem.operands.keys() & parsed.operands.keys() - {"logits", "gradient"}
    if any(problem.operands[name].size != parsed.operands[name].size for name in shared):
        raise UnsupportedError(f"MIOpenDriver cannot express its {', '.join(differences)}")
    return Printed(tuple(words), differences)
