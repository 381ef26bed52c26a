"""The LSTM. Work that does not depend on the previous step is done for the whole sequence at once.

Training saves the gates and states in the reserve, so the backward pass does not recompute them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from dnnbackend.ops.features import BASE_FEATURES, Feature
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.reference.fast.buffers import Buffers
from dnnbackend.reference.formulas.rnn import Weights, by_sweep
from dnnbackend.reference.runners import host_runner
from dnnbackend.runtime.dtypes import HALVES, Array

_HANDLES = BASE_FEATURES - {Feature.PROJECTION, Feature.SKIP_INPUT, Feature.DROPOUT}


class _Sweep(NamedTuple):
    """One layer in one direction. Its time axis is reversed for the reverse direction."""

    w: Weights
    gates: Array  # (T, N, 4 * hidden), after their sigmoid or tanh
    h: Array  # (T + 1, N, hidden): before each step, and after the last
    c: Array
    ended: Array  # (T, N, 1): where a sample is past its length

    def forward(self) -> None:
        """Runs every step. On entry, `gates` must hold the product of the input and `w_ih`."""
        size, dtype = self.h.shape[2], self.h.dtype
        # sigmoid(x) = 0.5 + 0.5 * tanh(0.5 * x), so one tanh serves all four gates.
        scale = numpy.repeat(numpy.array([0.5, 0.5, 1, 0.5], dtype), size)
        shift, bias = 1 - scale, self.w.get("b_ih", 0) + self.w.get("b_hh", 0)
        for t, gates in enumerate(self.gates):
            gates += (self.w["w_hh"] @ self.h[t].T).T  # BLAS is quicker with the weights first
            gates += bias
            gates *= scale
            numpy.tanh(gates, out=gates)
            gates *= scale
            gates += shift
            i, f, g, o = _split(gates)
            numpy.add(f * self.c[t], i * g, out=self.c[t + 1])
            numpy.multiply(o, numpy.tanh(self.c[t + 1]), out=self.h[t + 1])
            if self.ended[t].any():
                for state in self.h, self.c:
                    numpy.copyto(state[t + 1], state[t], where=self.ended[t])

    def backward(self, dy: Array, dh: Array, dc: Array, d_gates: Array) -> tuple[Array, Array]:
        """Fills `d_gates`, and returns the gradients of the initial states."""
        for t in reversed(range(len(dy))):
            (i, f, g, o), (di, df, dg, do) = _split(self.gates[t]), _split(d_gates[t])
            squashed, through_o = numpy.tanh(self.c[t + 1]), (dy[t] + dh) * o
            through_c = dc + through_o * (1 - squashed * squashed)
            through_i, old_dc = through_c * i, through_c * f
            numpy.multiply(through_i * g, 1 - i, out=di)
            numpy.multiply(old_dc * self.c[t], 1 - f, out=df)
            numpy.multiply(through_i, 1 - g * g, out=dg)
            numpy.multiply(through_o * squashed, 1 - o, out=do)
            old_dh = (self.w["w_hh"].T @ d_gates[t].T).T
            if self.ended[t].any():
                for gradient, kept in (d_gates[t], 0), (old_dh, dh), (old_dc, dc):
                    numpy.copyto(gradient, kept, where=self.ended[t])
            dh, dc = old_dh, old_dc
        return dh, dc


def _split(gates: Array) -> Array:
    return gates.reshape(len(gates), 4, -1).swapaxes(0, 1)


def _rows(sequence: Array) -> Array:
    return sequence.reshape(-1, sequence.shape[2])


def _in_order(sequence: Array, direction: int) -> Array:
    return sequence[::-1] if direction else sequence


class _Network:
    def __init__(self, problem: RnnProblem) -> None:
        self.rnn = rnn = problem.rnn
        steps, batch, _ = problem.x.shape
        kept = 1 if problem.kind == "inference" else rnn.num_layers * rnn.directions
        states = kept, steps + 1, batch, rnn.hidden_size
        self.shapes = {
            "x": problem.x.shape,
            "between": (rnn.num_layers - 1, *problem.y.shape),
            "gates": (kept, steps, batch, 4 * rnn.hidden_size),
            "h": states,
            "c": states,
        }
        self.tape = Buffers(problem.dtype, **{n: math.prod(s) for n, s in self.shapes.items()})

    def _views(self, call: Call) -> tuple[list[Array], list[_Sweep]]:
        """Each layer's input, and the sweeps. In inference, all sweeps reuse one set of buffers."""
        memory = numpy.asarray(call.reserve.memory if call.reserve else call.scratch)
        x, between, *tape = (self.tape.get(memory, *each) for each in self.shapes.items())
        ended = numpy.arange(len(x))[:, None, None] >= call.lengths[:, None]
        sweeps = []
        for at, w in enumerate(by_sweep(self.rnn, numpy.ascontiguousarray(call.params))):
            gates, h, c = (each[at % len(each)] for each in tape)
            sweeps.append(_Sweep(w, gates, h, c, _in_order(ended, at % self.rnn.directions)))
        return [x, *between], sweeps

    def _directions(self, layer: int, y: Array) -> Iterator[tuple[int, int, Array]]:
        """Yields each direction, the index of its sweep, and its part of y in the sweep's order."""
        for direction, part in enumerate(numpy.split(y, self.rnn.directions, axis=2)):
            yield direction, layer * self.rnn.directions + direction, _in_order(part, direction)

    def forward(self, call: Call) -> None:
        inputs, sweeps = self._views(call)
        inputs[0][...] = call.x
        numpy.copyto(inputs[0], 0, where=sweeps[0].ended)
        for layer, y in enumerate([*inputs[1:], numpy.asarray(call.y)]):
            for direction, at, part in self._directions(layer, y):
                sweep, x = sweeps[at], _rows(_in_order(inputs[layer], direction))
                sweep.h[0], sweep.c[0] = _state(call.h0, at), _state(call.c0, at)
                numpy.matmul(x, sweep.w["w_ih"].T, out=_rows(sweep.gates))
                sweep.forward()
                part[...] = sweep.h[1:]
                part[sweep.ended[..., 0]] = 0
                numpy.asarray(call.h)[at], numpy.asarray(call.c)[at] = sweep.h[-1], sweep.c[-1]

    def backward(self, call: Call) -> None:
        inputs, sweeps = self._views(call)
        dy = numpy.asarray(call.dy)
        dweights = by_sweep(self.rnn, numpy.asarray(call.dparams))
        d_gates = numpy.empty_like(sweeps[0].gates)
        d_rows = _rows(d_gates)
        for layer, x in reversed(list(enumerate(inputs))):
            dx = numpy.zeros_like(x)
            for direction, at, part in self._directions(layer, dy):
                sweep, dw = sweeps[at], dweights[at]
                d_initial = sweep.backward(part, _state(call.dh, at), _state(call.dc, at), d_gates)
                numpy.asarray(call.dh0)[at], numpy.asarray(call.dc0)[at] = d_initial
                numpy.matmul(d_rows.T, _rows(_in_order(x, direction)), out=dw["w_ih"])
                numpy.matmul(d_rows.T, _rows(sweep.h[:-1]), out=dw["w_hh"])
                if self.rnn.bias:
                    dw["b_ih"][...] = dw["b_hh"][...] = d_gates.sum(1).sum(0)
                dx += _in_order((d_rows @ sweep.w["w_ih"]).reshape(x.shape), direction)
            dy = dx
        numpy.asarray(call.dx)[...] = dy


def _state(tensor: object, at: int) -> Array:
    return numpy.zeros((), numpy.float32) if tensor is None else numpy.asarray(tensor)[at]


def lstm_runners(problem: RnnProblem) -> Iterator[Runner]:
    if problem.rnn.cell == "lstm" and problem.dtype not in HALVES:
        network, is_inference = _Network(problem), problem.kind == "inference"
        yield host_runner(
            "lstm",
            network.backward if problem.kind == "backward" else network.forward,
            handles=_HANDLES,
            scratch_bytes=network.tape.nbytes if is_inference else 0,
            reserve_bytes=0 if is_inference else network.tape.nbytes,
        )
