"""A block of device memory: who owns it, and which streams have work on it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from dnnbackend.errors import InvalidArgumentError, OutOfMemoryError
from dnnbackend.locks import new_lock
from dnnbackend.runtime import captures
from dnnbackend.runtime.stream import Stream, on_stream_or_default

if TYPE_CHECKING:
    from dnnbackend.runtime.allocator import Allocator
    from dnnbackend.runtime.device import Device

_ordering = new_lock()


def _free_caches_and_retry(allocator: Allocator, nbytes: int, stream: Stream) -> int:
    stream.device.free_caches()
    try:
        if pointer := allocator.allocate(nbytes, stream):
            return pointer
    except MemoryError as error:
        raise OutOfMemoryError(nbytes, str(stream.device)) from error
    raise OutOfMemoryError(nbytes, str(stream.device))


def give_back(
    allocator: Allocator, pointer: int, nbytes: int, home: Stream, users: tuple[Stream, ...] = ()
) -> None:
    """Frees a block on `home`, the stream that allocated it, after the work of its `users`."""
    on_stream_or_default(home, lambda stream: allocator.deallocate(pointer, nbytes, stream), users)


class DeviceMemory:
    """The block of memory under a tensor and its views: `tensor.memory`.

    It either comes from an allocator, and returns there with its last reference, or is borrowed
    from `owner`. It cannot be copied or pickled.

    The block orders the streams that use it. A read waits for the last write, and a write or
    the block's release waits for every use. Work on a single stream never waits.

    Attributes:
        pointer: The address of the block's first byte.
        nbytes: The block's size.
        read_only: Whether the block is refused as an output.
        device: The device that it is on.
        owner: For borrowed memory, an object that is kept alive with the block.
    """

    __slots__ = (
        "__weakref__",
        "_allocator",
        "_home",
        "device",
        "exposed",
        "nbytes",
        "owner",
        "pointer",
        "read_only",
        "users",
        "version",
        "writer",
    )

    def __init__(
        self,
        device: Device,
        pointer: int,
        nbytes: int,
        owner: object = None,
        read_only: bool = False,
    ) -> None:
        self._allocator: Allocator | None = None
        self._home: Stream
        self.device = device
        self.pointer = pointer
        self.nbytes = nbytes
        self.owner = owner
        self.read_only = read_only
        self.writer: Stream | None = None  # the stream of the last write
        self.users: tuple[Stream, ...] = ()  # the streams that are ordered after the last write
        self.version = 0  # counts writes
        self.exposed = False

    @staticmethod
    def allocate(allocator: Allocator, nbytes: int, stream: Stream) -> DeviceMemory:
        """Allocates a block. If memory runs out, frees the device's caches and tries once more."""
        device = stream.device
        if not nbytes:
            return DeviceMemory(device, 0, 0)
        try:
            pointer = allocator.allocate(nbytes, stream)
        except MemoryError:
            pointer = 0
        if not pointer:
            pointer = _free_caches_and_retry(allocator, nbytes, stream)
        memory = DeviceMemory(device, pointer, nbytes)
        memory._allocator = allocator
        # A reused block may have work pending on this stream, so treat allocation as a write.
        memory._home = memory.writer = stream
        memory.users = (stream,)
        if pointer % device.alignment:
            raise InvalidArgumentError(
                f"the allocator returned {pointer:#x}, not a multiple of {device.alignment}"
            )
        return memory

    @property
    def allocator(self) -> Allocator | None:
        """The allocator that the block came from, or None for borrowed memory."""
        return self._allocator

    @property
    def is_private(self) -> bool:
        """Whether we see every write to the block. False if it is borrowed or exposed."""
        return self._allocator is not None and not self.exposed

    def expose(self) -> None:
        """Marks the block as one that another library may use without our knowledge."""
        self.exposed = True
        self.version += 1

    def before_read(self, stream: Stream) -> None:
        """Makes `stream` wait for the last write, and records it as a user."""
        if stream not in self.users:
            with _ordering:
                if self.writer is not None:
                    stream.wait(self.writer)
                self.users = (*(user for user in self.users if not user.closed), stream)

    def before_write(self, stream: Stream) -> None:
        """Makes `stream` wait for every earlier use, and records it as the writer."""
        if self.users != (stream,):
            with _ordering:
                for user in self.users:
                    stream.wait(user)
                self.users = (stream,)
        self.writer = stream
        self.version += 1

    def release(self) -> None:
        """Returns the block to its allocator now, if it has one. It must not be used afterwards."""
        allocator, self._allocator = self._allocator, None
        if allocator is None:
            return
        home = self._home
        if self.exposed and not self.device.is_host:
            self.device.quarantine.add(allocator, self.pointer, self.nbytes, home)
        elif self.users == (home,) and home is self.device.default_stream:  # it is never closed
            allocator.deallocate(self.pointer, self.nbytes, home)
        elif self.users == (home,) and not home.closed:
            give_back(allocator, self.pointer, self.nbytes, home)
        else:
            captures.defer_until_capture_ends(
                give_back, allocator, self.pointer, self.nbytes, home, self.users
            )

    def __del__(self, _is_finalizing: object = sys.is_finalizing) -> None:
        if self._allocator is not None and not _is_finalizing():  # type: ignore[operator]
            self.release()

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("device memory cannot be copied or pickled; use tensor.numpy()")

    def __repr__(self) -> str:
        return f"<DeviceMemory of {self.nbytes:,} bytes at {self.pointer:#x} on {self.device}>"
