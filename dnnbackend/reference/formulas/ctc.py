"""CTC by the forward-backward recursion, in logarithms, for all samples at once.

A sample's states are its labels with a blank before, between and after them.
"""

from types import SimpleNamespace

import numpy

from dnnbackend.ops.ctc import CTC_LOSS, CtcProblem, CtcTargets
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array

NEVER = -numpy.inf


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return numpy.asarray(shifted - numpy.log(numpy.exp(shifted).sum(-1, keepdims=True)))


def states_of(targets: CtcTargets, blank: int) -> Array:
    """The class of each state, padded with blanks. Infeasible samples get only blanks."""
    states = numpy.full((len(targets.starts), 2 * targets.longest + 1), blank)
    for sample in numpy.flatnonzero(targets.feasible):
        start, length = targets.starts[sample], targets.label_lengths[sample]
        states[sample, 1 : 2 * length : 2] = targets.labels[start : start + length]
    return states


def _moved(scores: Array, by: int) -> Array:
    """Scores moved `by` states later, or earlier if it is negative."""
    moved = numpy.full_like(scores, NEVER)
    if by > 0:
        moved[:, by:] = scores[:, :-by]
    else:
        moved[:, :by] = scores[:, -by:]
    return moved


@register_formula(CTC_LOSS)
def ctc_loss(problem: CtcProblem, given: SimpleNamespace) -> dict[str, Array]:
    targets: CtcTargets = given.targets
    steps, batch, classes = problem.logits.shape
    log_p, states = log_softmax(given.logits), states_of(targets, problem.blank)
    position, last = numpy.arange(states.shape[1]), 2 * targets.label_lengths[:, None]
    emitted = numpy.take_along_axis(log_p, states[None], axis=2)
    running = numpy.arange(steps)[:, None, None] < targets.input_lengths[:, None]
    # A path may jump over the blank between two different labels.
    jump_into = numpy.where(states != numpy.roll(states, 2, axis=1), 0, NEVER)

    # For each state at step t, alpha sums the paths that reach it and beta those that go on.
    alpha, beta = numpy.empty_like(emitted), numpy.empty_like(emitted)
    now = numpy.where(position == 0, 0, numpy.full(states.shape, NEVER))
    for t in range(steps):
        arriving = numpy.logaddexp(numpy.logaddexp(now, _moved(now, 1)), _moved(now, 2) + jump_into)
        alpha[t] = now = numpy.where(running[t], arriving + emitted[t], now)
    ends = numpy.where((position == last) | (position == last - 1), 0, NEVER)
    log_total = numpy.logaddexp.reduce(now + ends, axis=1)
    now = ends
    for t in reversed(range(steps)):
        beta[t], onward = now, now + emitted[t]
        stay_or_step = numpy.logaddexp(onward, _moved(onward, -1))
        leaving = numpy.logaddexp(stay_or_step, _moved(onward + jump_into, -2))
        now = numpy.where(running[t], leaving, now)

    possible = targets.feasible & (log_total != NEVER)
    share = numpy.exp(alpha + beta - log_total[:, None])
    slots = numpy.arange(steps * batch).reshape(steps, batch, 1) * classes + states
    occupancy = numpy.bincount(slots.ravel(), share.ravel(), log_p.size).reshape(log_p.shape)
    return {
        "loss": numpy.where(possible, 0 - log_total, 0 if problem.zero_infeasible else numpy.inf),
        "gradient": numpy.where(running & possible[:, None], numpy.exp(log_p) - occupancy, 0),
    }
