"""Bounds for RNN and CTC, whose errors build up along the sequence."""

import math

import numpy

from dnnbackend.conformance.bounds.model import (
    EXACT,
    Context,
    Errors,
    roundoff,
    sum_error,
)
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.planning.runner import Trait
from dnnbackend.runtime.dtypes import accumulator


def rnn(problem: RnnProblem, given: Context) -> Errors:
    """A statistical allowance, relative to each result's largest element.

    Gates and states may be rounded to the operands' type at every step of every layer.
    """
    steps, batch, _ = problem.x.shape
    unit = 2 * roundoff(problem.dtype) + 16 * roundoff(accumulator(problem.dtype))
    unit += 2**-10 * (Trait.TF32 in given.traits)
    growth = math.sqrt(steps * problem.rnn.num_layers + 3) * (
        2 if problem.kind == "backward" else 1
    )
    errors: Errors = {
        name: unit * growth * max(abs(values).max(), 1)
        for name, values in given.oracle(problem).items()
    }
    running = numpy.arange(steps)[:, None, None] < given.lengths.reshape(batch, 1)
    for name in errors.keys() & {"y", "dx"}:
        errors[name] = numpy.where(running, errors[name], EXACT)
    return errors


def ctc(problem: CtcProblem, given: Context) -> Errors:
    """Each step may round a score: a logarithm about as large as the loss."""
    lengths, loss = given.targets.input_lengths, given.oracle(problem)["loss"]
    largest = numpy.nan_to_num(abs(given.logits), posinf=0).max((0, 2))
    size = numpy.nan_to_num(loss, posinf=0) + largest + math.log(problem.logits.shape[2]) + 1
    error = sum_error(int(lengths.max()) + 2, size, problem.dtype)
    running = numpy.arange(problem.logits.shape[0])[:, None] < lengths
    gradient = numpy.where(running & given.targets.feasible, 2 * error, EXACT)
    return {
        "loss": numpy.where(given.targets.feasible, error, EXACT),
        "gradient": gradient[..., None],
    }
