"""CTC with both recursions in one loop: the backward one is the forward one, mirrored.

Scores are float64 logarithms, indexed `(step, state, sample)` so a shift of states is a slice.
"""

import numpy

from dnnbackend.ops.ctc import CtcProblem, CtcTargets
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.reference.formulas.ctc import NEVER, log_softmax, states_of
from dnnbackend.runtime.dtypes import Array, float64, store

_LOWEST = numpy.finfo(float64).min
_NEGLIGIBLE = -700.0  # exp is several times slower where it underflows


def _exp_in_place(scores: Array) -> Array:
    return numpy.asarray(numpy.exp(numpy.maximum(scores, _NEGLIGIBLE, out=scores), out=scores))


def _with_mirror(array: Array) -> Array:
    """Appends a copy of each sample (the last axis) in which all other axes are reversed."""
    return numpy.concatenate([array, numpy.flip(array, tuple(range(array.ndim - 1)))], axis=-1)


def _log_add(a: Array, b: Array) -> Array:
    """A faster `numpy.logaddexp`, which is not vectorised."""
    top, gap = numpy.maximum(a, b), numpy.minimum(a, b)
    gap -= numpy.maximum(top, _LOWEST)
    return numpy.asarray(top + numpy.log(1 + _exp_in_place(gap)))


def _arrivals(emitted: Array, states: Array, first_step: Array, first_state: Array) -> Array:
    """The total score of the paths into each state at each step, without that step's emission."""
    arrivals = numpy.empty_like(emitted)
    # Even states are blanks. `labels[i]` comes before `blanks[i]`, so the first is never reached.
    blanks, labels = numpy.full((2, *states[::2].shape), NEVER)
    may_jump = states[1::2] != numpy.roll(states[1::2], 1, axis=0)
    for t, arriving in enumerate(arrivals):
        if (starting := numpy.flatnonzero(first_step == t)).size:
            blanks[:, starting] = labels[:, starting] = NEVER
            blanks[first_state[starting] // 2, starting] = 0
        arriving[::2] = to_blanks = _log_add(blanks, labels)
        # Between two different labels, any path that may enter the blank may also skip it.
        before = numpy.where(may_jump, to_blanks[:-1], blanks[:-1])
        arriving[1::2] = to_labels = _log_add(labels[1:], before)
        numpy.add(to_blanks, emitted[t, ::2], out=blanks)
        numpy.add(to_labels, emitted[t, 1::2], out=labels[1:])
    return arrivals


def ctc_loss(problem: CtcProblem) -> Launch:
    steps, batch, classes = problem.logits.shape
    samples = numpy.arange(batch)

    def launch(call: Call) -> None:
        targets: CtcTargets = call.targets
        log_p = log_softmax(numpy.array(call.logits, float64, order="C"))
        states, lengths = states_of(targets, problem.blank).T.copy(), targets.input_lengths
        last = numpy.where(targets.feasible, 2 * targets.label_lengths, 0)  # each final state
        slots = samples * classes + states
        emitted = log_p.reshape(steps, -1).take(slots, axis=1)
        arrivals = _arrivals(
            _with_mirror(emitted),
            _with_mirror(states),
            numpy.concatenate([numpy.zeros_like(lengths), steps - lengths]),
            numpy.concatenate([numpy.zeros_like(last), len(states) - 1 - last]),
        )
        # The score of all paths through each state at each step. Each step's sum is the total.
        through = numpy.add(emitted, arrivals[..., :batch], out=emitted)
        through += arrivals[::-1, ::-1, batch:]
        log_total = numpy.where(lengths > 0, numpy.logaddexp.reduce(through[0]), 0)
        through -= log_total

        places = numpy.arange(steps)[:, None, None] * (batch * classes) + slots
        occupancy = numpy.bincount(places.ravel(), _exp_in_place(through).ravel(), log_p.size)
        gradient = numpy.exp(log_p) - occupancy.reshape(log_p.shape)
        possible = targets.feasible & (log_total != NEVER)
        gradient[(numpy.arange(steps)[:, None] >= lengths) | ~possible] = 0
        loss = numpy.where(possible, 0 - log_total, 0 if problem.zero_infeasible else numpy.inf)
        store(numpy.asarray(call.loss), loss)
        store(numpy.asarray(call.gradient), gradient)

    return launch
