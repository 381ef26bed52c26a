"""The persistent algorithms, which keep the recurrent weights on the chip."""

from collections.abc import Sequence

from dnnbackend.cuda.enums import MathType, RnnAlgorithm
from dnnbackend.cuda.handle import Handle
from dnnbackend.cuda.rnn.network import Network
from dnnbackend.errors import UnsupportedError
from dnnbackend.gpu.rnn import Pointers
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnCell, RnnDescriptor
from dnnbackend.runtime.stream import Stream

_REGISTER_BYTES = 256 << 10  # of one multiprocessor
_WEIGHTS_SHARE = 0.4  # of all registers; with more, the kernels spill and can be 20 times slower
_TILE = 8  # the tensor-core kernels need a multiple of this many sequences, and of hidden units


def _uses_tensor_cores(problem: RnnProblem) -> bool:
    hidden, batch = problem.rnn.hidden_size, problem.x.shape[1]
    # The GRU's backward kernels are fast only at their own sizes.
    is_fussy = problem.rnn.cell == RnnCell.GRU and problem.kind != "inference" and hidden > 256
    return batch % _TILE == 0 and hidden % (128 if is_fussy else _TILE) == 0


def beats_standard(problem: RnnProblem, multiprocessors: int) -> bool:
    """A step of the standard algorithm costs two launches; a persistent one grows with batch."""
    rnn, batch = problem.rnn, problem.x.shape[1]
    weight_bytes = rnn.gates * rnn.hidden_size**2 * problem.dtype.itemsize
    if weight_bytes > _WEIGHTS_SHARE * _REGISTER_BYTES * multiprocessors:
        return False
    if not _uses_tensor_cores(problem):  # then it takes one sequence at a time
        return batch <= (_TILE if rnn.hidden_size < 1024 else 3)
    is_costly = rnn.bidirectional or rnn.cell == RnnCell.GRU
    return batch * rnn.hidden_size <= (1 << 16 if is_costly else 1 << 17)


def fits_one_block(problem: RnnProblem) -> bool:
    """Whether cuDNN has a kernel that holds all the recurrent weights in one block's registers."""
    rnn, is_inference = problem.rnn, problem.kind == "inference"
    if rnn.projection_size or (rnn.cell == RnnCell.RELU and not is_inference):
        return False  # `close_at_zero` does not correct the slope of these kernels
    largest = 192 if is_inference else 128  # the backward kernels hold fewer
    return rnn.hidden_size <= largest * (2 if rnn.gates == 1 else 1)


def one_block_is_fastest(problem: RnnProblem) -> bool:
    """A few sequences occupy only a few blocks, so large weights are better spread out."""
    return problem.rnn.hidden_size <= 128 or problem.x.shape[1] > _TILE


class Persistent:
    """A `VendorRnn`. It needs full-length sequences, so other batches use the standard algorithm.

    Both passes choose by the lengths alone, so a reserve is read by the algorithm that wrote it.
    """

    def __init__(
        self,
        handle: Handle,
        problem: RnnProblem,
        math: MathType,
        rnn: RnnDescriptor,
        algorithm: RnnAlgorithm = RnnAlgorithm.PERSIST_STATIC,
    ) -> None:
        self._steps, self._batch, _ = problem.x.shape
        self._whole = whole = Network(handle, problem, math, rnn, algorithm)
        self._ragged = ragged = Network(handle, problem, math, rnn)
        if whole.parameter_count != ragged.parameter_count:
            raise UnsupportedError("the two algorithms lay their parameters out differently")
        self.parameter_count, self.place = whole.parameter_count, whole.place
        self.workspace_bytes = max(whole.workspace_bytes, ragged.workspace_bytes)
        self.reserve_bytes = max(whole.reserve_bytes, ragged.reserve_bytes)

    def _network(self, batch_sizes: Sequence[int]) -> Network:
        is_whole = (len(batch_sizes), batch_sizes[-1]) == (self._steps, self._batch)
        return self._whole if is_whole else self._ragged

    def forward(self, stream: Stream, batch_sizes: Sequence[int], pointers: Pointers) -> None:
        self._network(batch_sizes).forward(stream, batch_sizes, pointers)

    def backward(self, stream: Stream, batch_sizes: Sequence[int], pointers: Pointers) -> None:
        self._network(batch_sizes).backward(stream, batch_sizes, pointers)
