"""The persistent algorithms, which keep the recurrent weights on the chip."""

from collections.abc import Sequence

from dnnbackend.cuda.enums import MathType, RnnAlgorithm
from dnnbackend.cuda.handle import Handle
from dnnbackend.cuda.rnn.network import Network
from dnnbackend.errors import UnsupportedError
from dnnbackend.gpu.rnn import Pointers
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnDescriptor
from dnnbackend.runtime.stream import Stream

_LARGEST_BATCH = 128  # at twice this, the standard algorithm is faster
_LARGEST_STATE = 1024


def beats_standard(problem: RnnProblem) -> bool:
    return problem.x.shape[1] <= _LARGEST_BATCH and problem.rnn.hidden_size <= _LARGEST_STATE


def fits_one_block(problem: RnnProblem) -> bool:
    """Whether cuDNN has a kernel that holds all the recurrent weights in one block's registers.

    Its backward kernels hold fewer, and a training pass must suit them.
    """
    rnn, largest = problem.rnn, 192 if problem.kind == "inference" else 128
    return not rnn.projection_size and rnn.hidden_size <= largest * (2 if rnn.gates == 1 else 1)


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
