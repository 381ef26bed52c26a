"""The part of an RNN that is fixed at plan time: the vendor's calls, and the buffers' offsets."""

from collections.abc import Callable

import attrs
import numpy

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.pointwise import pointwise
from dnnbackend.gpu.kernels.rows import RowKernels
from dnnbackend.gpu.rnn.tables import parameter_table
from dnnbackend.gpu.rnn.vendor import VendorRnn
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnDescriptor
from dnnbackend.runtime.regions import Regions

STATES_IN = ("h0", "c0", "dh", "dc")
_STATES_OUT = ("h", "c", "dh0", "dc0")


class _Segment:
    """The layers that the vendor runs in one call: all of them, or one if there is dropout."""

    def __init__(self, device: GpuDevice, rnn: RnnDescriptor, vendor: VendorRnn) -> None:
        self.rnn, self.vendor = rnn, vendor
        table, self.width = parameter_table(rnn, vendor)
        self.pack, self.unpack = (device.to_device(each) for each in table)
        self.has_our_layout = numpy.array_equal(table.pack, numpy.arange(len(table.unpack)))


def _segment_descriptors(problem: RnnProblem) -> list[RnnDescriptor]:
    rnn = attrs.evolve(problem.rnn, dropout=0.0)
    if not problem.dropout:
        return [rnn]
    first = attrs.evolve(rnn, num_layers=1)
    later = attrs.evolve(first, input_size=rnn.output_size, skip_input=False)
    return [first, *[later] * (rnn.num_layers - 1)]


class Staging:
    """An RNN's segments, and the offsets of their buffers in the scratch and the reserve."""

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
        self.states = problem.operands.keys() & {*STATES_IN, *_STATES_OUT}
        for name in self.states:
            sizes[name] = problem.operands[name].nbytes // len(vendors)
        scratch = Regions()
        self.offsets = {name: scratch.add(size).offset for name, size in sizes.items()}
        self.scratch_bytes = scratch.nbytes
        most = max(scratch.nbytes, problem.params.nbytes) // self.itemsize
        self.rows = RowKernels(device, problem.dtype, most)

    def whole(self, nbytes: int) -> int:
        """Rounds a size in bytes up to whole elements."""
        return -(-nbytes // self.itemsize) * self.itemsize
