"""One network, run by one of cuDNN's algorithms."""

import ctypes
import functools
from collections.abc import Sequence

from dnnbackend.cuda import legacy
from dnnbackend.cuda.enums import ForwardMode, MathType, RnnAlgorithm, WeightGradientMode
from dnnbackend.cuda.handle import Handle
from dnnbackend.cuda.rnn.descriptors import Batch, describe_batch, describe_network
from dnnbackend.cuda.rnn.relu import close_at_zero
from dnnbackend.gpu.arguments import queried_size
from dnnbackend.gpu.rnn import Pointers
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnCell, RnnDescriptor, RnnParameter
from dnnbackend.runtime.stream import Stream

BATCHES_KEPT = 8  # how many sets of sequence lengths have their descriptors cached
_ANY_ADDRESS = 1 << 20  # a dummy base: cuDNN reports a parameter's address, not its offset


class Network:
    """A `VendorRnn`. cuDNN reads the lengths from the descriptors, and uploads them itself."""

    def __init__(
        self,
        handle: Handle,
        problem: RnnProblem,
        math: MathType,
        rnn: RnnDescriptor,
        algorithm: RnnAlgorithm = RnnAlgorithm.STANDARD,
    ) -> None:
        cudnn, dtype = handle.cudnn, problem.dtype
        self._handle, self._gates, self._directions = handle, rnn.gates, rnn.directions
        self._itemsize = dtype.itemsize
        self._mode = ForwardMode.INFERENCE if problem.kind == "inference" else ForwardMode.TRAINING
        describe = functools.partial(describe_batch, cudnn, rnn, dtype)
        steps, batch, _ = problem.x.shape
        full = (batch,) * steps
        # Never evict the full batch's descriptors: a graph's replays may read lengths from them.
        self._full = {full: describe(full)}
        self._ragged = functools.lru_cache(BATCHES_KEPT)(describe)
        largest = [full]
        if algorithm == RnnAlgorithm.STANDARD and min(steps, batch) > 1:
            largest.append((batch,) * (steps - 1) + (batch - 1,))  # unequal lengths may need more
        with handle.planning():
            self._no_dropout = legacy.descriptor(cudnn, "Dropout")
            cudnn.cudnnSetDropoutDescriptor(self._no_dropout, handle, 0, None, 0, 0)
            self._network = describe_network(cudnn, rnn, dtype, algorithm, math, self._no_dropout)
            self._weight_bytes = queried_size(
                cudnn.cudnnGetRNNWeightSpaceSize, handle, self._network
            )
            work, reserve = zip(*map(self._space_bytes, largest), strict=True)
        self.parameter_count = self._weight_bytes // dtype.itemsize
        self.workspace_bytes: int = max(work)
        self.reserve_bytes: int = max(reserve)
        self._close_relu = None
        if problem.kind == "backward" and rnn.cell == RnnCell.RELU:
            self._close_relu = close_at_zero(handle.device, dtype, self.reserve_bytes)

    def _batch(self, batch_sizes: tuple[int, ...]) -> Batch:
        return self._full.get(batch_sizes) or self._ragged(batch_sizes)

    def _space_bytes(self, batch_sizes: tuple[int, ...]) -> tuple[int, int]:
        """The workspace and the reserve that a batch needs."""
        handle, x = self._handle, self._batch(batch_sizes).x
        work, reserve = ctypes.c_size_t(), ctypes.c_size_t()
        handle.cudnn.cudnnGetRNNTempSpaceSizes(handle, self._network, self._mode, x, work, reserve)
        return work.value, reserve.value

    def place(self, parameter: RnnParameter, gate: int) -> int:
        """A gate's offset. cuDNN numbers the input's gates in our order, the state's, then w_hr."""
        handle, (kind, source) = self._handle, parameter.name.split("_")
        layer = parameter.layer * self._directions + parameter.direction
        index = ["ih", "hh", "hr"].index(source) * self._gates + gate
        matrix, bias = ctypes.c_void_p(), ctypes.c_void_p()
        with handle.planning():
            shapes = [legacy.descriptor(handle.cudnn, "Tensor") for _ in range(2)]
            which = self._network, layer, self._weight_bytes, _ANY_ADDRESS, index
            handle.cudnn.cudnnGetRNNWeightParams(handle, *which, shapes[0], matrix, shapes[1], bias)
        address = (matrix if kind == "w" else bias).value
        assert address is not None, f"cuDNN has no place for {parameter}"
        return (address - _ANY_ADDRESS) // self._itemsize

    def _spaces(self, weights: int, at: Pointers) -> tuple[int, ...]:
        work, reserve = (self.workspace_bytes, at.workspace), (self.reserve_bytes, at.reserve)
        return self._weight_bytes, weights, *work, *reserve

    def forward(self, stream: Stream, batch_sizes: Sequence[int], pointers: Pointers) -> None:
        handle, at, (x, y, h, c) = self._handle, pointers, self._batch(tuple(batch_sizes))
        operands = x, at.x, y, at.y, h, at.h0, at.h, c, at.c0, at.c
        arguments = self._network, self._mode, None, *operands, *self._spaces(at.params, at)
        handle.enqueue(stream, handle.cudnn.cudnnRNNForward, *arguments)

    def backward(self, stream: Stream, batch_sizes: Sequence[int], pointers: Pointers) -> None:
        handle, at, (x, y, h, c) = self._handle, pointers, self._batch(tuple(batch_sizes))
        if self._close_relu:
            self._close_relu(stream, at.reserve)
        states = h, at.h0, at.dh, at.dh0, c, at.c0, at.dc, at.dc0
        operands = y, at.y, at.dy, x, at.dx, *states, *self._spaces(at.params, at)
        handle.enqueue(stream, handle.cudnn.cudnnRNNBackwardData_v8, self._network, None, *operands)
        operands = x, at.x, h, at.h0, y, at.y, *self._spaces(at.dparams, at)
        settings = self._network, WeightGradientMode.ADD, None
        handle.enqueue(stream, handle.cudnn.cudnnRNNBackwardWeights_v8, *settings, *operands)
