"""What a vendor's library supplies for an RNN."""

from collections.abc import Sequence
from typing import Protocol

import attrs

from dnnbackend.ops.rnn_descriptor import RnnParameter
from dnnbackend.runtime.stream import Stream


@attrs.define
class Pointers:
    """Aligned device addresses. 0 means absent, and an absent state counts as zeros.

    x, y and their gradients have one row for each step of each sequence, time-major and packed.
    States are `(layers * directions, batch_sizes[0], size)`.
    """

    params: int
    workspace: int
    reserve: int = 0  # 0 in inference
    x: int = 0
    y: int = 0
    h0: int = 0
    c0: int = 0
    h: int = 0
    c: int = 0
    dy: int = 0
    dh: int = 0
    dc: int = 0
    dx: int = 0
    dh0: int = 0
    dc0: int = 0
    dparams: int = 0  # holds zeros before the backward pass


class VendorRnn(Protocol):
    """One network without dropout, for batches up to a problem's T steps and N sequences.

    `batch_sizes[t]` is the number of sequences that have a step t. It never grows with t, and is
    never 0. `workspace_bytes` and `reserve_bytes` must suffice for every such batch, and
    `reserve_bytes` must be the same for training and backward.
    """

    parameter_count: int  # elements in the vendor's layout; those that `place` skips are zeros
    workspace_bytes: int
    reserve_bytes: int  # 0 for inference

    def place(self, parameter: RnnParameter, gate: int) -> int:
        """The element offset of one gate's rows. Gates count in our order; w_hr is gate 0."""

    def forward(self, stream: Stream, batch_sizes: Sequence[int], pointers: Pointers) -> None: ...

    def backward(self, stream: Stream, batch_sizes: Sequence[int], pointers: Pointers) -> None:
        """Computes dx, dh0, dc0 and dparams. It may overwrite the reserve, which is a copy."""
