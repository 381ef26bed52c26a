"""Recurrent networks, with one primitive for each layer. They compute in float32."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy

from dnnbackend import Call, Feature, Runner, TensorSpec
from dnnbackend.extend import Slot
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.descriptors import Description, Format
from dnnbackend.onednn.enums import Algorithm, Arg, Direction, Propagation
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import CACHE_LINE, Place, Schedule
from dnnbackend.ops.rnn import RnnProblem

_RESERVE = "reserve.memory"  # where a `Call` has it
_ACTIVATIONS = {"relu": Algorithm.ELTWISE_RELU, "tanh": Algorithm.ELTWISE_TANH}
_WEIGHTS = {"w_ih": Arg.WEIGHTS, "w_hh": Arg.WEIGHTS_ITER}
_INITIAL = {"h": Arg.SRC_ITER, "c": Arg.SRC_ITER_C}
_FINAL = {"h": Arg.DST_ITER, "c": Arg.DST_ITER_C}
_DIFF_WEIGHTS = {"w_ih": Arg.DIFF_WEIGHTS, "w_hh": Arg.DIFF_WEIGHTS_ITER}
_DIFF_INITIAL = {"h": Arg.DIFF_SRC_ITER, "c": Arg.DIFF_SRC_ITER_C}
_DIFF_FINAL = {"h": Arg.DIFF_DST_ITER, "c": Arg.DIFF_DST_ITER_C}

# For each of our gates, its place in oneDNN. A GRU's second bias has its own for the last gate.
_GRU_GATES, _GRU_RECURRENT_BIASES = [1, 0, 2], [1, 0, 3]


def _zero(_: Call, *arrays: Any) -> None:
    for array in arrays:
        array.fill(0)


def _join_biases(gates: Sequence[list[int]], _: Call, bias: Any, *ours: Any) -> None:
    bias.fill(0)
    for places, part in zip(gates, ours, strict=False):
        bias[0][:, places] += part


def _split_biases(gates: Sequence[list[int]], _: Call, bias: Any, *ours: Any) -> None:
    for places, part in zip(gates, ours, strict=False):
        part[...] = bias[0][:, places]


class _Network:
    """Both passes lay out the reserve in the same way, by calling `_forward_of` for each layer."""

    def __init__(self, schedule: Schedule, problem: RnnProblem) -> None:
        self.schedule, self.problem, self.rnn = schedule, problem, problem.rnn
        self.states = "hc" if self.rnn.cell == "lstm" else "h"
        self.is_gru, self.reserve_bytes = self.rnn.cell == "gru", 0
        self.gates = _GRU_GATES if self.is_gru else list(range(self.rnn.gates))
        self.bias_gates = self.gates, _GRU_RECURRENT_BIASES if self.is_gru else self.gates
        self.layers, x = [], schedule.staged(schedule["x"])
        for _ in range(self.rnn.num_layers):
            self.layers.append(self._forward_of(x))
            x = self.layers[-1][1][Arg.DST]
        if self.reserve_bytes:
            spec = TensorSpec((self.reserve_bytes,), "uint8")
            schedule.slots[_RESERVE] = Slot(_RESERVE, 0, spec, 1)

    def forward(self) -> None:
        schedule = self.schedule
        for layer, (description, operands) in enumerate(self.layers):
            with schedule.scope():
                reads = self._inputs(layer, description, operands)
                writes = {role: each for role, each in operands.items() if role not in reads}
                schedule.run(description, reads, writes)
            for name in self.states:
                schedule.copy(operands[_FINAL[name]], self._state(name, layer))
        schedule.copy(operands[Arg.DST], schedule["y"])

    def backward(self) -> None:
        schedule, dy = self.schedule, self.schedule["dy"]
        for layer, (forward, operands) in reversed(list(enumerate(self.layers))):
            description = self._describe(Propagation.BACKWARD, operands, forward)
            dx = schedule.temporary_like(operands[Arg.SRC]) if layer else schedule["dx"]
            with schedule.scope():
                reads = operands | self._inputs(layer, description, operands) | {Arg.DIFF_DST: dy}
                writes: dict[Arg, Slot | Place] = {Arg.DIFF_SRC: dx}
                for name in self.states:
                    reads[_DIFF_FINAL[name]] = self._state(f"d{name}", layer)
                    writes[_DIFF_INITIAL[name]] = self._state(f"d{name}0", layer)
                for role in _DIFF_WEIGHTS.values():
                    writes[role] = self._zeroed(description.format_of(role))
                writes[Arg.DIFF_BIAS] = dbias = schedule.temporary_like(operands[Arg.BIAS])
                schedule.in_numpy(_zero, dbias)
                schedule.run(description, reads, writes)
                for name, role in _DIFF_WEIGHTS.items():
                    self._store_weights(writes[role], name, layer)
                split = functools.partial(_split_biases, self.bias_gates)
                schedule.in_numpy(split, dbias, *self._biases("dparams", layer))
            dy = dx

    # Primitives

    def _forward_of(self, x: Slot) -> tuple[Description, dict[Arg, Any]]:
        """A layer's primitive and operands. `_inputs` supplies those that are only shapes here."""
        rnn, (steps, batch, features) = self.rnn, x.shape
        size, stack = rnn.hidden_size, (1, rnn.directions)

        def shaped(*shape: int) -> Slot:
            return Slot("", 0, TensorSpec(shape, "float32"), 1)

        operands: dict[Arg, Any] = {
            Arg.SRC: x,
            Arg.WEIGHTS: shaped(*stack, features, rnn.gates, size),
            Arg.WEIGHTS_ITER: shaped(*stack, size, rnn.gates, size),
            Arg.BIAS: shaped(*stack, rnn.gates + self.is_gru, size),
            Arg.DST: self._kept(TensorSpec((steps, batch, rnn.output_size), "float32")),
        }
        for name in self.states:
            operands[_INITIAL[name]] = state = shaped(*stack, batch, size)
            operands[_FINAL[name]] = self._kept(state.spec)
        if self.problem.kind == "inference":
            return self._describe(Propagation.FORWARD_INFERENCE, operands), operands
        description = self._describe(Propagation.FORWARD_TRAINING, operands)
        workspace = description.format_of(Arg.WORKSPACE)
        room = self._kept(TensorSpec((workspace.nbytes,), "uint8"))
        return description, operands | {Arg.WORKSPACE: Place(room.source, room.offset, workspace)}

    def _describe(
        self, kind: Propagation, operands: dict[Arg, Any], forward: Description | None = None
    ) -> Description:
        schedule, cell = self.schedule, self.rnn.cell
        formats = [
            operands[Arg.SRC],
            *(operands[_INITIAL[name]] for name in self.states),
            *(schedule.any(operands[role]) for role in _WEIGHTS.values()),
            *([None, None] if cell == "lstm" else []),  # for peepholes and a projection
            operands[Arg.BIAS],
            operands[Arg.DST],
            *(operands[_FINAL[name]] for name in self.states),
        ]
        both = self.rnn.bidirectional
        direction = Direction.BIDIRECTIONAL_CONCAT if both else Direction.UNIDIRECTIONAL_LEFT2RIGHT
        arguments = [direction, *formats, *(formats if forward else []), 0]
        if cell in _ACTIVATIONS:
            arguments = [_ACTIVATIONS[cell], *arguments, 0.0, 0.0]
        name = {"lstm": "lstm", "gru": "lbr_gru"}.get(cell, "vanilla_rnn")
        # Not `schedule.describe`: the implementation named "ref" is built on fast products.
        if forward:
            return Description(schedule.library, f"{name}_backward", kind, *arguments, forward)
        return Description(schedule.library, f"{name}_forward", kind, *arguments)

    def _inputs(
        self, layer: int, description: Description, operands: dict[Arg, Any]
    ) -> dict[Arg, Any]:
        bias = self.schedule.temporary_like(operands[Arg.BIAS])
        join = functools.partial(_join_biases, self.bias_gates)
        self.schedule.in_numpy(join, bias, *self._biases("params", layer))
        inputs: dict[Arg, Any] = {Arg.SRC: operands[Arg.SRC], Arg.BIAS: bias}
        for name, role in _WEIGHTS.items():
            inputs[role] = self.schedule.room_for(description.format_of(role))
            self._load_weights(name, layer, inputs[role])
        return inputs | {_INITIAL[name]: self._state(f"{name}0", layer) for name in self.states}

    # Parameters

    def _parameter(self, flat: str, name: str, layer: int) -> Slot:
        """As `(directions, gates, hidden, ...)`."""
        rnn = self.rnn
        count = len(rnn.parameters) // rnn.num_layers
        parts = rnn.parameters[layer * count : (layer + 1) * count]
        start, stop = parts[0].offset, parts[-1].offset + parts[-1].size
        first = next(each for each in parts if each.name == name)
        rows = self.schedule[flat][start:stop].reshape((rnn.directions, -1))
        rows = rows[:, first.offset - start :][:, : first.size]
        return rows.reshape((rnn.directions, rnn.gates, rnn.hidden_size, *first.shape[1:]))

    def _biases(self, flat: str, layer: int) -> list[Slot]:
        return [self._parameter(flat, name, layer) for name in ("b_ih", "b_hh") if self.rnn.bias]

    def _load_weights(self, name: str, layer: int, target: Place) -> None:
        with self.schedule.scope():
            ours = self._parameter("params", name, layer)
            if self.is_gru:
                theirs = self.schedule.temporary_like(ours)
                for gate, place in enumerate(self.gates):
                    self.schedule.copy(ours[:, gate], theirs[:, place])
            else:
                theirs = self.schedule.staged(ours)
            self.schedule.copy(theirs[None].permute((0, 1, 4, 2, 3)), target)

    def _store_weights(self, source: Slot | Place, name: str, layer: int) -> None:
        with self.schedule.scope():
            ours = self._parameter("dparams", name, layer)
            theirs = self.schedule.temporary_like(ours) if self.is_gru else ours
            self.schedule.copy(source, theirs[None].permute((0, 1, 4, 2, 3)))
            if self.is_gru:
                for gate, place in enumerate(self.gates):
                    self.schedule.copy(theirs[:, place], ours[:, gate])

    # Memory

    def _zeroed(self, format: Format) -> Place:
        """For a gradient that oneDNN adds to."""
        room = self.schedule.temporary(TensorSpec((format.nbytes,), "uint8"))
        self.schedule.in_numpy(_zero, room)
        return Place(room.source, room.offset, format)

    def _kept(self, spec: TensorSpec) -> Slot:
        """Room for a result, in the reserve if there is one."""
        if self.problem.kind == "inference":
            return self.schedule.temporary(spec)
        slot = Slot(_RESERVE, self.reserve_bytes, spec, 1)
        self.reserve_bytes += spec.nbytes + -spec.nbytes % CACHE_LINE
        return slot

    def _state(self, name: str, layer: int) -> Slot:
        """A layer's part of a state or its gradient, or zeros if that was not given."""
        rnn, given = self.rnn, self.schedule.get(name)
        if given:
            return given[None, layer * rnn.directions : (layer + 1) * rnn.directions]
        zeros = self.schedule.floats(1, rnn.directions, self.problem.x.shape[1], rnn.hidden_size)
        self.schedule.in_numpy(_zero, zeros)
        return zeros


def _suits(problem: RnnProblem, call: Call) -> bool:
    """oneDNN takes no lengths, and its ReLU turns NaN into 0."""
    if call.lengths.min() < problem.x.shape[0]:
        return False
    inputs = (call.x, call.params, call.h0) if problem.rnn.cell == "relu" else ()
    return all(numpy.isfinite(each).all() for each in inputs if each is not None)


def runners(library: OneDnn, problem: RnnProblem, others: Sequence[Runner]) -> Iterator[Runner]:
    """A call that does not suit oneDNN goes to one of the `others`, in both of its passes."""
    other = next(each for each in others if problem.features.issubset(each.handles))
    reserve_bytes = other.reserve_bytes

    def write(schedule: Schedule, problem: RnnProblem) -> None:
        nonlocal reserve_bytes
        network = _Network(schedule, problem)
        (network.backward if problem.kind == "backward" else network.forward)()
        reserve_bytes = max(reserve_bytes, network.reserve_bytes)

    def either(ours: Runner) -> Callable[[Call], None]:
        fast, general = ours.prepared().launch, other.prepared().launch
        assert fast is not None
        assert general is not None
        return lambda call: (fast if _suits(problem, call) else general)(call)

    for ours in offer(library, "onednn", problem, write, ANY_STRIDES | {Feature.BIDIRECTIONAL}):
        yield attrs.evolve(
            ours,
            prepare=functools.partial(either, ours),
            scratch_bytes=max(ours.scratch_bytes, other.scratch_bytes),
            reserve_bytes=reserve_bytes,
        )
