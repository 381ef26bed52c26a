"""Exports our tensors to other libraries, and keeps their memory from being reused too soon."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any

from dnnbackend.runtime import captures
from dnnbackend.runtime.dtypes import bfloat16
from dnnbackend.runtime.memory import give_back
from dnnbackend.runtime.stream import Stream, order_after

if TYPE_CHECKING:
    from dnnbackend.runtime.allocator import Allocator
    from dnnbackend.runtime.device import Device
    from dnnbackend.runtime.tensor import Tensor

_NO_ORDERING = -1
_QUARANTINE_BYTES = 256 << 20
_QUARANTINE_BLOCKS = 256


class Quarantine:
    """Holds freed blocks that were exported: a consumer may still use them on unknown streams.

    They can be reused only after synchronizing the whole device, so they are released in batches.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: collections.deque[tuple[Allocator, int, int, Stream]] = collections.deque()

    def add(self, allocator: Allocator, pointer: int, nbytes: int, home: Stream) -> None:
        self._blocks.append((allocator, pointer, nbytes, home))

    def clear_if_full(self) -> None:
        sizes = [nbytes for _, _, nbytes, _ in self._blocks.copy()]
        if len(sizes) >= _QUARANTINE_BLOCKS or sum(sizes) >= _QUARANTINE_BYTES:
            self.clear()

    def clear(self) -> None:
        if self._blocks:
            captures.defer_until_capture_ends(self._release)

    def _release(self) -> None:
        blocks = list(captures.drain(self._blocks))
        self._device.synchronize()
        for block in blocks:
            give_back(*block)


def _order_before(consumer: Stream, tensor: Tensor) -> None:
    """Makes `consumer` wait for our reads as well as our write, because it may write."""
    memory = tensor.memory
    for user in {memory.writer, *memory.users}:
        if user is not None:
            order_after(consumer, user)


def _expose(tensor: Tensor) -> None:
    captures.refuse("exporting a tensor", tensor.device.default_stream)
    tensor.memory.expose()
    tensor.device.quarantine.clear_if_full()


def prepare_dlpack(tensor: Tensor, stream: int | None) -> None:
    """Makes the consumer's `stream`, in DLPack's numbering, wait for our work on the tensor."""
    device = tensor.device
    if device.is_host:
        valid = stream is None
    else:
        reserved = (0,) if device.is_cuda else (1, 2)
        valid = stream is None or (
            isinstance(stream, int) and stream >= _NO_ORDERING and stream not in reserved
        )
    if not valid:
        raise BufferError(f"stream cannot be {stream!r} for a tensor on {device}")
    if device.is_host or stream == _NO_ORDERING:
        _expose(tensor)
    else:
        consumer = device.wrap_stream(stream or 0)  # first, so `_expose` sees a capture on it
        _expose(tensor)
        _order_before(consumer, tensor)


def cuda_array_interface(tensor: Tensor) -> dict[str, Any]:
    if not tensor.device.is_cuda or tensor.dtype == bfloat16:
        raise AttributeError(f"{tensor} has no __cuda_array_interface__; use DLPack")
    _expose(tensor)
    stream = tensor.memory.writer
    if stream is None or stream.closed:
        stream = tensor.device.default_stream
    _order_before(stream, tensor)
    return {
        "version": 3,
        "shape": tensor.shape,
        "typestr": tensor.dtype.str,
        "strides": tuple(step * tensor.dtype.itemsize for step in tensor.strides),
        "data": (tensor.pointer if tensor.spec.size else 0, tensor.memory.read_only),
        "stream": stream.exchange_handle,
    }
