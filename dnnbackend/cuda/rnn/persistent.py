"""The persistent algorithm, which keeps the recurrent weights on the chip."""

from collections.abc import Sequence

from dnnbackend.cuda.enums import MathType, RnnAlgorithm
from dnnbackend.cuda.handle import Handle
from dnnbackend.cuda.rnn.network import Network
from dnnbackend.errors import UnsupportedError
from dnnbackend.gpu.rnn import Pointers
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.ops.rnn_descriptor import RnnDescriptor
from dnnbackend.runtime.stream import Stream


class Persistent:
    """A `VendorRnn`. It needs full-length sequences, so other batches use the standard algorithm.

    Both passes choose by the lengths alone, so a reserve is read by the algorithm that wrote it.
    """

    def __init__(
        self, handle: Handle, problem: RnnProblem, math: MathType, rnn: RnnDescriptor
    ) -> None:
        self._steps, self._batch, _ = problem.x.shape
        self._whole = whole = Network(handle, problem, math, rnn, RnnAlgorithm.PERSIST_STATIC)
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
