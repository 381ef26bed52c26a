"""Recurrent networks, one step at a time.

Each piece of the forward pass returns its result together with a function that takes the
result's gradient and gives its arguments'. The backward pass calls those in reverse.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy

from dnnbackend.ops import dropout
from dnnbackend.ops.random_bits import random_words
from dnnbackend.ops.rnn import RNN_BACKWARD, RNN_FORWARD, RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnDescriptor
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import Array

Weights = dict[str, Array]  # of one layer and direction, by name
Back = Callable[..., Any]

# A cell takes its gates' input and recurrent terms and the states. Its `back` takes the new
# states' gradients, and gives those of its four arguments.
Cell = Callable[[Array, Array, Array, Array], tuple[Array, Array, Back]]


def _sigmoid(x: Array) -> Array:
    return numpy.asarray(0.5 + 0.5 * numpy.tanh(0.5 * x))


def _relu(from_x: Array, from_h: Array, h: Array, c: Array) -> tuple[Array, Array, Back]:
    new = numpy.maximum(from_x + from_h, 0)
    return new, c, lambda dh, dc: (gates := dh * numpy.sign(new), gates, 0, dc)


def _tanh(from_x: Array, from_h: Array, h: Array, c: Array) -> tuple[Array, Array, Back]:
    new = numpy.tanh(from_x + from_h)
    return new, c, lambda dh, dc: (gates := dh * (1 - new**2), gates, 0, dc)


def _lstm(from_x: Array, from_h: Array, h: Array, c: Array) -> tuple[Array, Array, Back]:
    i, f, g, o = numpy.split(from_x + from_h, 4, axis=1)
    i, f, g, o = _sigmoid(i), _sigmoid(f), numpy.tanh(g), _sigmoid(o)
    new_c = f * c + i * g
    squashed = numpy.tanh(new_c)

    def back(dh: Array, dc: Array) -> Any:
        dc = dc + dh * o * (1 - squashed**2)
        di, df, dg = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2)
        gates = numpy.hstack([di, df, dg, dh * squashed * o * (1 - o)])
        return gates, gates, 0, dc * f

    return o * squashed, new_c, back


def _gru(from_x: Array, from_h: Array, h: Array, c: Array) -> tuple[Array, Array, Back]:
    (xr, xz, xn), (hr, hz, hn) = numpy.split(from_x, 3, axis=1), numpy.split(from_h, 3, axis=1)
    r, z = _sigmoid(xr + hr), _sigmoid(xz + hz)
    n = numpy.tanh(xn + r * hn)

    def back(dh: Array, dc: Array) -> Any:
        dn = dh * (1 - z) * (1 - n**2)
        dr, dz = dn * hn * r * (1 - r), dh * (h - n) * z * (1 - z)
        return numpy.hstack([dr, dz, dn]), numpy.hstack([dr, dz, dn * r]), dh * z, dc

    return (1 - z) * n + z * h, c, back


_CELLS: dict[str, Cell] = {"relu": _relu, "tanh": _tanh, "lstm": _lstm, "gru": _gru}


def _sweep(
    rnn: RnnDescriptor, w: Weights, x: Array, h: Array, c: Array, running: Array, reverse: bool
) -> tuple[Array, Array, Array, Back]:
    """One layer in one direction. A sample's state is unchanged where it is not `running`."""
    steps, batch, features = x.shape
    rows, width = x.reshape(-1, features), rnn.gates * rnn.hidden_size
    from_x = rows @ w["w_ih"].T if "w_ih" in w else numpy.tile(rows, rnn.gates)
    from_x = (from_x + w.get("b_ih", 0)).reshape(steps, batch, width)
    y, tape = numpy.zeros((steps, batch, rnn.state_size), x.dtype), []
    for t in reversed(range(steps)) if reverse else range(steps):
        hidden, new_c, cell_back = _CELLS[rnn.cell](
            from_x[t], h @ w["w_hh"].T + w.get("b_hh", 0), h, c
        )
        new_h = hidden @ w["w_hr"].T if "w_hr" in w else hidden
        tape.append((t, h, hidden, cell_back))
        y[t] = numpy.where(running[t], new_h, 0)
        h, c = numpy.where(running[t], new_h, h), numpy.where(running[t], new_c, c)

    def back(dy: Array, dh: Array, dc: Array, dw: Weights) -> Any:
        d_from_x = numpy.empty_like(from_x)
        for t, old_h, hidden, cell_back in reversed(tape):
            d_hidden = numpy.where(running[t], dh + dy[t], 0)
            if "w_hr" in w:
                dw["w_hr"] += d_hidden.T @ hidden
                d_hidden = d_hidden @ w["w_hr"]
            d_from_x[t], d_from_h, old_dh, old_dc = cell_back(
                d_hidden, numpy.where(running[t], dc, 0)
            )
            dw["w_hh"] += d_from_h.T @ old_h
            if "b_hh" in w:
                dw["b_hh"] += d_from_h.sum(0)
            dh = numpy.where(running[t], old_dh + d_from_h @ w["w_hh"], dh)
            dc = numpy.where(running[t], old_dc, dc)
        d_from_x = numpy.where(running, d_from_x, 0)  # a NaN state must not reach the padding
        d_rows = d_from_x.reshape(steps * batch, width)
        if "b_ih" in w:
            dw["b_ih"] += d_rows.sum(0)
        if "w_ih" not in w:
            return d_from_x.reshape(steps, batch, rnn.gates, rnn.hidden_size).sum(2), dh, dc
        dw["w_ih"] += d_rows.T @ rows
        return (d_rows @ w["w_ih"]).reshape(x.shape), dh, dc

    return y, h, c, back


def by_sweep(rnn: RnnDescriptor, flat: Array) -> list[Weights]:
    sweeps: list[Weights] = [{} for _ in range(rnn.num_layers * rnn.directions)]
    for part, view in zip(rnn.parameters, rnn.unpack(flat), strict=True):
        sweeps[part.layer * rnn.directions + part.direction][part.name] = view
    return sweeps


def _mask(problem: RnnProblem, given: SimpleNamespace, layer: int) -> Any:
    """The dropout mask that multiplies the input of a layer."""
    if not (layer and problem.dropout):
        return 1
    size = math.prod(problem.y.shape)
    words = random_words(given.reserve.dropout_key, numpy.arange(size) + (layer - 1) * size)
    kept = words >> numpy.uint64(64 - dropout.RANDOM_BITS) >= dropout.threshold(problem.dropout)
    return (kept * dropout.gain(problem.dropout)).astype(given.x.dtype).reshape(problem.y.shape)


def _states(problem: RnnProblem, h: Array | None, c: Array | None, like: Array) -> list[Array]:
    """Writable copies, or zeros. Cells other than the LSTM pass their c through."""
    rnn = problem.rnn
    stack = rnn.num_layers * rnn.directions, problem.x.shape[1]
    return [
        numpy.zeros((*stack, size), like.dtype) if state is None else state.copy()
        for state, size in ((h, rnn.state_size), (c, rnn.hidden_size))
    ]


def _network(problem: RnnProblem, given: SimpleNamespace) -> tuple[Array, Array, Array, list[Back]]:
    rnn, weights = problem.rnn, by_sweep(problem.rnn, given.params)
    running = numpy.arange(problem.x.shape[0])[:, None, None] < given.lengths[:, None]
    x, backs = numpy.where(running, given.x, 0), []
    h, c = _states(problem, given.h0, given.c0, x)
    for layer in range(rnn.num_layers):
        x, outputs = x * _mask(problem, given, layer), []
        for direction in range(rnn.directions):
            at = layer * rnn.directions + direction
            y, h[at], c[at], back = _sweep(
                rnn, weights[at], x, h[at].copy(), c[at].copy(), running, bool(direction)
            )
            outputs.append(y)
            backs.append(back)
        x = numpy.concatenate(outputs, axis=2)
    return x, h, c, backs


@register_formula(RNN_FORWARD)
def forward(problem: RnnProblem, given: SimpleNamespace) -> dict[str, Array]:
    y, h, c, _ = _network(problem, given)
    return {"y": y, "h": h} if problem.c is None else {"y": y, "h": h, "c": c}


@register_formula(RNN_BACKWARD)
def backward(problem: RnnProblem, given: SimpleNamespace) -> dict[str, Array]:
    rnn, backs = problem.rnn, _network(problem, given)[3]
    dparams = numpy.zeros(rnn.parameter_count, given.x.dtype)
    dweights, dy = by_sweep(rnn, dparams), given.dy
    dh, dc = _states(problem, given.dh, given.dc, dy)
    for layer in reversed(range(rnn.num_layers)):
        dx = 0
        for direction, part in enumerate(numpy.split(dy, rnn.directions, axis=2)):
            at = layer * rnn.directions + direction
            through, dh[at], dc[at] = backs[at](part, dh[at], dc[at], dweights[at])
            dx = dx + through
        dy = dx * _mask(problem, given, layer)
    results = {"dx": dy, "dh0": dh, "dparams": dparams}
    return results if problem.dc0 is None else {**results, "dc0": dc}
