"""Where scratch and results get their memory."""

from __future__ import annotations

import abc
import collections
import functools
import weakref
from typing import TYPE_CHECKING

from dnnbackend.errors import OutOfMemoryError
from dnnbackend.locks import new_lock
from dnnbackend.runtime import captures

if TYPE_CHECKING:
    from dnnbackend.runtime.device import Device
    from dnnbackend.runtime.stream import Stream

ALIGNMENT = 256
_IDLE_FLOOR = 256 << 20

_Idle = dict[tuple[int, int], collections.deque[int]]  # addresses, by stream serial and size


class Allocator(abc.ABC):
    """Hands out device memory in stream order. Implement it to use a framework's pool."""

    @abc.abstractmethod
    def allocate(self, nbytes: int, stream: Stream) -> int:
        """The address of `nbytes` (never 0) that later work on `stream` may use.

        It is a multiple of the device's `alignment`. To refuse, raise `OutOfMemoryError`.
        """

    @abc.abstractmethod
    def deallocate(self, pointer: int, nbytes: int, stream: Stream) -> None:
        """Takes a block back. Work already enqueued on `stream` may still be using it."""


@functools.lru_cache(256)
def block_size(nbytes: int) -> int:
    """Eight sizes to each doubling, so similar requests share blocks and waste under 1/8."""
    step = 1 << (nbytes.bit_length() - 4) if nbytes > 8 * ALIGNMENT else ALIGNMENT
    return -(-nbytes // step) * step


def _free_all(device: Device, idle: _Idle) -> None:
    for blocks in idle.values():
        for pointer in blocks:
            captures.afterwards(device.raw_free, pointer)


class CachingAllocator(Allocator):
    """Keeps freed blocks for the stream that freed them, so a steady loop never allocates.

    Every call takes and returns blocks, so that needs no lock: other threads and the garbage
    collector cannot come in within an operation on a deque, or a `+=` on an integer.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._idle: _Idle = {}
        self._trimming = new_lock()
        self.current_bytes = 0
        self.peak_bytes = 0
        self.cached_bytes = 0
        device.register_pool(self)
        weakref.finalize(self, _free_all, device, self._idle).atexit = False

    def allocate(self, nbytes: int, stream: Stream) -> int:
        size = block_size(nbytes)
        try:
            pointer = self._idle[stream.serial, size].pop()
            self.cached_bytes -= size
        except LookupError:
            pointer = self._new_block(size, nbytes)
        self.current_bytes += size
        if self.current_bytes > self.peak_bytes:
            self.peak_bytes = self.current_bytes
        return pointer

    def deallocate(self, pointer: int, nbytes: int, stream: Stream) -> None:
        size = block_size(nbytes)
        self.current_bytes -= size
        self.cached_bytes += size
        try:
            self._idle[stream.serial, size].append(pointer)
        except KeyError:
            self._idle.setdefault((stream.serial, size), collections.deque()).append(pointer)

    def reset_peak(self) -> None:
        self.peak_bytes = self.current_bytes

    def trim(self, stream_serial: int | None = None) -> None:
        """Returns cached blocks to the device: all of them, or those of a stream that has ended."""
        with self._trimming:  # a second thread that is short of memory must wait for the frees
            for key, blocks in self._idle.copy().items():
                serial, size = key
                if serial == stream_serial:  # any other stream's deque may be about to get a block
                    self._idle.pop(key, None)
                if stream_serial in (None, serial):
                    for pointer in captures.drain(blocks):
                        self.cached_bytes -= size
                        captures.afterwards(self._device.raw_free, pointer)

    def _new_block(self, size: int, asked: int) -> int:
        # Ever-changing shapes would otherwise leave blocks of every size behind.
        if self.cached_bytes > max(_IDLE_FLOOR, 3 * self.peak_bytes):
            self.trim()
        try:
            return self._device.raw_allocate(size)
        except OutOfMemoryError:
            raise OutOfMemoryError(asked, str(self._device)) from None
