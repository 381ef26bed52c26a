"""Stages a call's operands for a `VendorRnn`, and its results back."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import attrs
import numpy

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.pointwise import pointwise
from dnnbackend.gpu.kernels.rows import RowKernels
from dnnbackend.gpu.rnn.tables import batch_tables, parameter_table
from dnnbackend.gpu.rnn.vendor import Pointers, VendorRnn
from dnnbackend.ops.problem import Feature
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnDescriptor
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.tensor import Tensor

_STATES_IN = ("h0", "c0", "dh", "dc")
_STATES_OUT = ("h", "c", "dh0", "dc0")


class _Segment:
    """The layers that the vendor runs in one call: all of them, or one if there is dropout."""

    def __init__(self, device: GpuDevice, rnn: RnnDescriptor, vendor: VendorRnn) -> None:
        self.rnn, self.vendor = rnn, vendor
        table, self.width = parameter_table(rnn, vendor)
        self.pack, self.unpack = (device.to_device(each) for each in table)


def _segment_descriptors(problem: RnnProblem) -> list[RnnDescriptor]:
    rnn = attrs.evolve(problem.rnn, dropout=0.0)
    if not problem.dropout:
        return [rnn]
    first = attrs.evolve(rnn, num_layers=1)
    later = attrs.evolve(first, input_size=rnn.output_size, skip_input=False)
    return [first, *[later] * (rnn.num_layers - 1)]


class _Adapter:
    """What is fixed with the plan: the segments, and where everything lies in scratch."""

    def __init__(
        self,
        device: GpuDevice,
        problem: RnnProblem,
        build: Callable[[RnnDescriptor], VendorRnn],
        max_batch: int,
    ) -> None:
        descriptors = _segment_descriptors(problem)
        distinct = {rnn: _Segment(device, rnn, build(rnn)) for rnn in dict.fromkeys(descriptors)}
        self.device, self.problem = device, problem
        self.segments = [distinct[rnn] for rnn in descriptors]
        self.itemsize = problem.dtype.itemsize
        self.stack = descriptors[0].num_layers * problem.rnn.directions
        vendors = [segment.vendor for segment in self.segments]

        steps, batch, _ = problem.x.shape
        self.max_batch, self.slices = max_batch, -(-batch // max_batch)

        kept, reserve = Regions(), Regions()
        self.kept_reserves = [kept.add(vendor.reserve_bytes).offset for vendor in vendors]
        output = problem.y.nbytes // batch * max_batch
        self.kept_outputs = [kept.add(output).offset for _ in vendors[1:]]
        self.kept_slices = [reserve.add(kept.nbytes).offset for _ in range(self.slices)]
        self.reserve_bytes = reserve.nbytes

        sequence = max(problem.x.nbytes, problem.y.nbytes)
        parameters = max(vendor.parameter_count for vendor in vendors) * self.itemsize
        sizes = {"workspace": max(vendor.workspace_bytes for vendor in vendors)}
        sizes |= {"tables": 8 * (steps + self.stack) * batch}
        sizes |= {"params": parameters, "x": sequence, "y": sequence}
        if problem.kind == "backward":
            sizes |= {"dparams": parameters, "dx": sequence, "dy": sequence}
            sizes |= {"reserve": self.whole(max(vendor.reserve_bytes for vendor in vendors))}
        if problem.dparams and self.slices > 1:
            sizes["share"] = problem.dparams.nbytes
            terms = dict.fromkeys(["dparams", "share"], problem.dparams)
            self.add = pointwise(device, "sum = dparams + share;", {"sum": problem.dparams}, terms)
        for name in problem.operands.keys() & {*_STATES_IN, *_STATES_OUT}:
            sizes[name] = problem.operands[name].nbytes // len(vendors)
        scratch = Regions()
        self.offsets = {name: scratch.add(size).offset for name, size in sizes.items()}
        self.scratch_bytes = scratch.nbytes
        most = max(scratch.nbytes, problem.params.nbytes) // self.itemsize
        self.rows = RowKernels(device, problem.dtype, most)

    def whole(self, nbytes: int) -> int:
        return -(-nbytes // self.itemsize) * self.itemsize

    def __call__(self, call: Call) -> None:
        for number in range(self.slices):
            launch = _Launch(self, call, number)
            (launch.backward if self.problem.kind == "backward" else launch.forward)()


class _Launch:
    """One slice of a call's batch, which is most often all of it.

    The first slice writes every result, as if the other sequences were empty. Later ones fill in
    their part. With one slice, one segment and whole sequences, only the parameters move.
    """

    def __init__(self, adapter: _Adapter, call: Call, number: int) -> None:
        self.adapter, self.problem, self.rows = adapter, adapter.problem, adapter.rows
        self.call, self.stream, self.is_first = call, call.stream, number == 0
        self.at = {name: call.scratch.pointer + offset for name, offset in adapter.offsets.items()}
        self.kept = call.reserve.memory.pointer + adapter.kept_slices[number] if call.reserve else 0
        steps, batch, _ = self.problem.x.shape
        lengths = numpy.where(numpy.arange(batch) // adapter.max_batch == number, call.lengths, 0)
        self.staged = len(adapter.segments) > 1 or lengths.min() < steps
        self.batch_sizes = [batch] * steps
        if self.staged:
            self.batch_sizes, sequences, states = batch_tables(lengths, steps, adapter.stack)
            tables = [*sequences, *states]
            joined = numpy.concatenate(tables)
            adapter.device.raw_upload(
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
        return int(tensor.pointer + index * (tensor.nbytes // len(self.adapter.segments)))

    def width(self, name: str) -> int:
        return self.problem.operands[name].shape[-1]

    def packed(self, name: str) -> int:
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
        """Applies the mask that lies before segment `index`."""
        mask = (
            self.call.reserve.dropout_key,
            (index - 1) * self.problem.y.size,
            self.problem.dropout,
        )
        table, count = self.pack_sequence
        self.rows.drop_out(self.stream, to, source, table, count, self.width("y"), *mask)
        return to

    def parameters(self, flat: int, index: int) -> int:
        before = sum(segment.rnn.parameter_count for segment in self.adapter.segments[:index])
        return flat + before * self.adapter.itemsize

    def enter(self, index: int) -> Pointers:
        """Stages a segment's parameters, states and input."""
        adapter, segment = self.adapter, self.adapter.segments[index]
        for table in segment.pack, segment.unpack:
            table.memory.before_read(self.stream)
        rows = segment.pack.pointer, segment.pack.shape[0], segment.width
        params = self.parameters(self.ours("params"), index)
        self.rows.gather(self.stream, self.at["params"], params, *rows)
        pointers = Pointers(self.at["params"], self.at["workspace"])
        for name in self.problem.operands.keys() & {*_STATES_IN, *_STATES_OUT}:
            setattr(pointers, name, self.at[name] if self.staged else self.ours(name))
            if self.staged and name in _STATES_IN:
                source = self.ours(name, index)
                self.rows.gather(
                    self.stream, self.at[name], source, *self.pack_state, self.width(name)
                )
        if index:
            below = self.kept + adapter.kept_outputs[index - 1]
            pointers.x = self.dropped(self.at["x"], below, index)
        else:
            pointers.x = self.packed("x")
        if index < len(adapter.kept_outputs):
            pointers.y = self.kept + adapter.kept_outputs[index]
        return pointers

    def leave(self, index: int, states: Iterable[tuple[str, str]]) -> None:
        """Gives each state back. An empty sequence's is the one that it came with."""
        for name, given in states:
            if self.staged and name in self.problem.operands:
                others = self.ours(given if self.is_first else name, index)
                rows = *self.unpack_state, self.width(name), others
                self.rows.gather(self.stream, self.ours(name, index), self.at[name], *rows)

    def forward(self) -> None:
        for index, segment in enumerate(self.adapter.segments):
            pointers = self.enter(index)
            pointers.y = pointers.y or (self.at["y"] if self.staged else self.ours("y"))
            if self.problem.kind == "training":
                pointers.reserve = self.kept + self.adapter.kept_reserves[index]
            if self.batch_sizes:
                segment.vendor.forward(self.stream, self.batch_sizes, pointers)
            self.leave(index, [("h", "h0"), ("c", "c0")])
        self.unpack("y", self.at["y"])

    def backward(self) -> None:
        adapter, rows, stream, dy = self.adapter, self.rows, self.stream, self.packed("dy")
        dparams = self.ours("dparams") if self.is_first else self.at["share"]
        for index, segment in reversed(list(enumerate(adapter.segments))):
            vendor, pointers = segment.vendor, self.enter(index)
            pointers.y, pointers.dy = pointers.y or self.packed("y"), dy
            pointers.dx = self.at["dx"] if self.staged else self.ours("dx")
            pointers.reserve, pointers.dparams = self.at["reserve"], self.at["dparams"]
            elements = adapter.whole(vendor.reserve_bytes) // adapter.itemsize
            rows.copy(stream, pointers.reserve, self.kept + adapter.kept_reserves[index], elements)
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
            adapter.add(Call(sum=total, dparams=total, share=share, stream=stream))


def rnn_runner(
    device: GpuDevice,
    problem: RnnProblem,
    name: str,
    build: Callable[[RnnDescriptor], VendorRnn],
    handles: Iterable[Feature],
    max_batch: int | None = None,
    **properties: Any,
) -> Runner:
    """`build` may raise `UnsupportedError`. `properties` are the runner's, such as its traits.

    With `max_batch`, the vendor gets that many sequences at a time, and needs room for no more.
    """
    runner = partial(Runner, name, handles={*handles, Feature.DROPOUT}, **properties)

    def prepare() -> Runner:
        adapter = _Adapter(device, problem, build, max_batch or problem.x.shape[1])
        return runner(
            launch=adapter, scratch_bytes=adapter.scratch_bytes, reserve_bytes=adapter.reserve_bytes
        )

    return runner(prepare=prepare)
