"""Copies a call's operands into the layouts of a `VendorRnn`, and its results back."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.rnn.staging import STATES_IN, Staging
from dnnbackend.gpu.rnn.tables import batch_tables
from dnnbackend.gpu.rnn.vendor import Pointers, VendorRnn
from dnnbackend.ops.features import Feature
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnDescriptor
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.runtime.tensor import Tensor


class _Launch:
    """Runs one slice of a call's batch. Usually there is only one slice.

    The first slice writes every result, as if the other slices' sequences were empty. Later slices
    fill in their part. With one slice, one segment and full-length sequences, at most the
    parameters are repacked. Otherwise `staged` is true, and sequences and states are copied too.
    """

    def __init__(self, staging: Staging, call: Call, number: int) -> None:
        self.staging, self.problem, self.rows = staging, staging.problem, staging.rows
        self.call, self.stream, self.is_first = call, call.stream, number == 0
        self.at = {name: call.scratch.pointer + offset for name, offset in staging.offsets.items()}
        self.kept = call.reserve.memory.pointer + staging.kept_slices[number] if call.reserve else 0
        steps, batch, _ = self.problem.x.shape
        lengths = numpy.where(numpy.arange(batch) // staging.max_batch == number, call.lengths, 0)
        self.staged = len(staging.segments) > 1 or lengths.min() < steps
        self.batch_sizes = [batch] * steps
        if self.staged:
            self.batch_sizes, sequences, states = batch_tables(lengths, steps, staging.stack)
            tables = [*sequences, *states]
            joined = numpy.concatenate(tables)
            staging.device.raw_upload(
                self.at["tables"], joined.ctypes.data, joined.nbytes, self.stream.handle
            )
            starts = numpy.cumsum([0, *(table.nbytes for table in tables)]).tolist()
            placed: list[tuple[int, int]] = [
                (self.at["tables"] + at, len(t)) for at, t in zip(starts, tables, strict=False)
            ]
            self.pack_sequence, self.unpack_sequence, self.pack_state, self.unpack_state = placed

    def ours(self, name: str, index: int = 0) -> int:
        """The address of an operand, or of one segment's part of a state; 0 if it is absent."""
        tensor: Any = getattr(self.call, name)
        if tensor is None:
            return 0
        return int(tensor.pointer + index * (tensor.nbytes // len(self.staging.segments)))

    def width(self, name: str) -> int:
        return self.problem.operands[name].shape[-1]

    def packed(self, name: str) -> int:
        """Packs a sequence operand for the vendor if necessary, and returns the address to pass."""
        if not self.staged:
            return self.ours(name)
        self.rows.gather(
            self.stream, self.at[name], self.ours(name), *self.pack_sequence, self.width(name)
        )
        return self.at[name]

    def unpack(self, name: str, source: int) -> None:
        if self.staged:
            rows = *self.unpack_sequence, self.width(name), 0 if self.is_first else self.ours(name)
            self.rows.gather(self.stream, self.ours(name), source, *rows)

    def dropped(self, to: int, source: int, index: int) -> int:
        """Applies the dropout mask between segments `index - 1` and `index`, and returns `to`."""
        mask = (
            self.call.reserve.dropout_key,
            (index - 1) * self.problem.y.size,
            self.problem.dropout,
        )
        table, count = self.pack_sequence
        self.rows.drop_out(self.stream, to, source, table, count, self.width("y"), *mask)
        return to

    def parameters(self, flat: int, index: int) -> int:
        before = sum(segment.rnn.parameter_count for segment in self.staging.segments[:index])
        return flat + before * self.staging.itemsize

    def enter(self, index: int) -> Pointers:
        """Stages a segment's parameters, states and input."""
        staging, segment = self.staging, self.staging.segments[index]
        for table in segment.pack, segment.unpack:
            table.memory.before_read(self.stream)
        pointers = Pointers(self.parameters(self.ours("params"), index), self.at["workspace"])
        if index or not segment.has_our_layout:  # a later segment's may be unaligned
            rows = segment.pack.pointer, segment.pack.shape[0], segment.width
            self.rows.gather(self.stream, self.at["params"], pointers.params, *rows)
            pointers.params = self.at["params"]
        for name in staging.states:
            setattr(pointers, name, self.at[name] if self.staged else self.ours(name))
            if self.staged and name in STATES_IN:
                source = self.ours(name, index)
                self.rows.gather(
                    self.stream, self.at[name], source, *self.pack_state, self.width(name)
                )
        if index:
            below = self.kept + staging.kept_outputs[index - 1]
            pointers.x = self.dropped(self.at["x"], below, index)
        else:
            pointers.x = self.packed("x")
        if index < len(staging.kept_outputs):
            pointers.y = self.kept + staging.kept_outputs[index]
        return pointers

    def leave(self, index: int, states: Iterable[tuple[str, str]]) -> None:
        """Copies each `(result, input)` state back. An empty sequence keeps its input state."""
        for name, given in states:
            if self.staged and name in self.problem.operands:
                others = self.ours(given if self.is_first else name, index)
                rows = *self.unpack_state, self.width(name), others
                self.rows.gather(self.stream, self.ours(name, index), self.at[name], *rows)

    def forward(self) -> None:
        for index, segment in enumerate(self.staging.segments):
            pointers = self.enter(index)
            pointers.y = pointers.y or (self.at["y"] if self.staged else self.ours("y"))
            if self.problem.kind == "training":
                pointers.reserve = self.kept + self.staging.kept_reserves[index]
            if self.batch_sizes:
                segment.vendor.forward(self.stream, self.batch_sizes, pointers)
            self.leave(index, [("h", "h0"), ("c", "c0")])
        self.unpack("y", self.at["y"])

    def backward(self) -> None:
        staging, rows, stream, dy = self.staging, self.rows, self.stream, self.packed("dy")
        dparams = self.ours("dparams") if self.is_first else self.at["share"]
        for index, segment in reversed(list(enumerate(staging.segments))):
            vendor, pointers = segment.vendor, self.enter(index)
            pointers.y, pointers.dy = pointers.y or self.packed("y"), dy
            pointers.dx = self.at["dx"] if self.staged else self.ours("dx")
            pointers.reserve, pointers.dparams = self.at["reserve"], self.at["dparams"]
            elements = staging.whole(vendor.reserve_bytes) // staging.itemsize
            rows.copy(stream, pointers.reserve, self.kept + staging.kept_reserves[index], elements)
            rows.copy(stream, pointers.dparams, 0, vendor.parameter_count)
            if self.batch_sizes:
                vendor.backward(stream, self.batch_sizes, pointers)
            table = segment.unpack.pointer, segment.unpack.shape[0], segment.width
            rows.gather(stream, self.parameters(dparams, index), pointers.dparams, *table)
            self.leave(index, [("dh0", "dh"), ("dc0", "dc")])
            if index:
                dy = self.dropped(self.at["dy"], pointers.dx, index)
        self.unpack("dx", self.at["dx"])
        if not self.is_first:
            total = self.call.dparams
            share = Tensor(self.call.scratch.memory, total.spec, dparams)
            staging.add(Call(sum=total, dparams=total, share=share, stream=stream))


def _launch(staging: Staging, call: Call) -> None:
    for number in range(staging.slices):
        launch = _Launch(staging, call, number)
        (launch.backward if staging.problem.kind == "backward" else launch.forward)()


def rnn_runner(
    device: GpuDevice,
    problem: RnnProblem,
    name: str,
    build: Callable[[RnnDescriptor], VendorRnn],
    handles: Iterable[Feature],
    max_batch: int | None = None,
    **properties: Any,
) -> Runner:
    """Makes a runner from a vendor's RNN.

    `build` makes the `VendorRnn` for a descriptor, and may raise `UnsupportedError`. `properties`
    go to the `Runner`, such as its traits. With `max_batch`, the vendor gets at most that many
    sequences at a time, and its buffers are sized for that.
    """
    runner = partial(Runner, name, handles={*handles, Feature.DROPOUT}, **properties)

    def prepare() -> Runner:
        staging = Staging(device, problem, build, max_batch or problem.x.shape[1])
        return runner(
            launch=partial(_launch, staging),
            scratch_bytes=staging.scratch_bytes,
            reserve_bytes=staging.reserve_bytes,
        )

    return runner(prepare=prepare)
