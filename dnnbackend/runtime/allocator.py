"""The allocator interface for scratch and results, and the default caching allocator."""

from __future__ import annotations

import abc
import collections
import functools
import weakref
from typing import TYPE_CHECKING

from dnnbackend.errors import InvalidArgumentError, OutOfMemoryError
from dnnbackend.locks import new_lock
from dnnbackend.runtime import captures

if TYPE_CHECKING:
    from dnnbackend.runtime.device import Device
    from dnnbackend.runtime.stream import Stream

ALIGNMENT = 256
_MIN_CACHE_LIMIT = 256 << 20

_Idle = dict[tuple[int, int], collections.deque[int]]  # addresses, by stream serial and size


class Allocator(abc.ABC):
    """A stream-ordered source of device memory.

    To use a framework's pool, subclass it and pass an instance as `get_backend(allocator=)`, or as
    one call's `scratch=`.
    """

    @abc.abstractmethod
    def allocate(self, nbytes: int, stream: Stream) -> int:
        """Allocates a block for work that is enqueued on `stream` from now on.

        Args:
            nbytes: The block's size. It is never 0.
            stream: The stream that will use the block. The block must be on `stream.device`, which
                need not be the thread's current device.

        Returns:
            The block's address, which must be a multiple of the device's `alignment`.

        Raises:
            OutOfMemoryError: There is no room. The library frees its caches and tries once more.
        """

    @abc.abstractmethod
    def deallocate(self, pointer: int, nbytes: int, stream: Stream) -> None:
        """Takes a block back.

        Args:
            pointer: The address that `allocate` returned.
            nbytes: The size that `allocate` was asked for.
            stream: The stream given to `allocate`, or the default stream if that one is closed.
                Work already enqueued on it may still be using the block.
        """


@functools.lru_cache(256)
def block_size(nbytes: int) -> int:
    """Rounds up to one of eight sizes per doubling, so that similar requests share blocks."""
    # Rounding wastes less than 1/8 of a large block.
    step = 1 << (nbytes.bit_length() - 4) if nbytes > 8 * ALIGNMENT else ALIGNMENT
    return -(-nbytes // step) * step


def _free_all(device: Device, idle: _Idle) -> None:
    for blocks in idle.values():
        for pointer in blocks:
            captures.defer_until_capture_ends(device.raw_free, pointer)


class CachingAllocator(Allocator):
    """The default allocator. It caches freed blocks per stream, so a steady loop never allocates.

    It is thread-safe. Before it asks the device for a new block, it empties a cache that exceeds
    both 256 MiB and three times `peak_bytes`. The counters include the rounding of block sizes.

    Args:
        device: The device to allocate on. Another device's streams get `InvalidArgumentError`.

    Attributes:
        current_bytes: The bytes in use.
        peak_bytes: The highest `current_bytes` since creation or `reset_peak()`.
        cached_bytes: The bytes in freed blocks that are kept for reuse.
    """

    # `allocate` and `deallocate` run in every call, so they take no lock. Neither another thread
    # nor the garbage collector can interrupt a deque operation, or a `+=` on an integer.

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
            pointer = self._new_block(size, nbytes, stream)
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
        """Sets `peak_bytes` to `current_bytes`."""
        self.peak_bytes = self.current_bytes

    def trim(self, stream_serial: int | None = None) -> None:
        """Returns cached blocks to the device. During a graph capture, the frees are deferred.

        Args:
            stream_serial: The `serial` of a closed stream, to free only its blocks. None frees all.
        """
        with self._trimming:  # a second thread that is short of memory must wait for the frees
            for key, blocks in self._idle.copy().items():
                serial, size = key
                if serial == stream_serial:  # keep other deques: a thread may be about to append
                    self._idle.pop(key, None)
                if stream_serial in (None, serial):
                    for pointer in captures.drain(blocks):
                        self.cached_bytes -= size
                        captures.defer_until_capture_ends(self._device.raw_free, pointer)

    def _new_block(self, size: int, asked: int, stream: Stream) -> int:
        # Another device's stream never has a cached block, so it always gets this far.
        if stream.device is not self._device:
            raise InvalidArgumentError(
                f"the allocator belongs to {self._device}, not to {stream.device}"
            )
        # Bound the cache: with ever-changing shapes it would collect blocks of every size.
        if self.cached_bytes > max(_MIN_CACHE_LIMIT, 3 * self.peak_bytes):
            self.trim()
        try:
            return self._device.raw_allocate(size)
        except OutOfMemoryError:
            raise OutOfMemoryError(asked, str(self._device)) from None
