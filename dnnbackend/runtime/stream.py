"""Queues of device work, and marks in them."""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING, Self

from dnnbackend.errors import InvalidArgumentError

if TYPE_CHECKING:
    from dnnbackend.runtime.device import Device

_serials = itertools.count()


class Event:
    """A point in a stream's work. `Stream.record` makes one."""

    def __init__(self, stream: Stream, timing: bool) -> None:
        self.device = device = stream.device
        self.timing = timing
        self.handle = device.raw_event_create(timing)
        weakref.finalize(self, device.raw_event_destroy, self.handle).atexit = False
        device.raw_event_record(self.handle, stream.handle)

    def synchronize(self) -> None:
        self.device.raw_event_synchronize(self.handle)

    def seconds_since(self, start: Event) -> float:
        """Waits for this event, and gives the device's time from `start` to it."""
        if not (isinstance(start, Event) and start.device is self.device):
            raise InvalidArgumentError(f"start must be an event on {self.device}, not {start!r}")
        if not (self.timing and start.timing):
            raise InvalidArgumentError("both events must come from record(timing=True)")
        start.synchronize()
        self.synchronize()
        return self.device.raw_event_seconds(start.handle, self.handle)


def _retire(device: Device, handle: int, serial: int, owned: bool) -> None:
    if owned:
        device.raw_stream_synchronize(handle)
    device.trim_pools(serial)
    if owned:
        device.raw_stream_destroy(handle)


class Stream:
    """Runs work in the order it was enqueued. Made by `create_stream` or `wrap_stream`."""

    def __init__(self, device: Device, handle: int, *, owned: bool, owner: object = None) -> None:
        self.device = device
        self.handle = handle
        self.serial = next(_serials)  # unlike a handle, never used again
        self._owner = owner
        self._retire = weakref.finalize(self, _retire, device, handle, self.serial, owned)
        self._retire.atexit = False

    @property
    def closed(self) -> bool:
        """Also for one that the garbage collector retired before the memory that it last used."""
        return not self._retire.alive

    def check_usable(self, device: Device) -> None:
        if self.device is not device:
            raise InvalidArgumentError(f"stream belongs to {self.device}, not to {device}")
        if self.closed:
            raise InvalidArgumentError("stream is closed")

    def synchronize(self) -> None:
        """Blocks until all work so far is done."""
        if not self.closed:
            self.device.raw_stream_synchronize(self.handle)

    def record(self, *, timing: bool = False) -> Event:
        self.check_usable(self.device)
        return Event(self, timing)

    def wait(self, other: Stream | Event) -> None:
        """Makes later work wait for an event, or for another stream's work so far."""
        self.check_usable(self.device)
        if not (isinstance(other, Stream | Event) and other.device is self.device):
            raise InvalidArgumentError(f"other must be a stream or an event on {self.device}")
        if isinstance(other, Stream):
            if other is self or other.closed:
                return
            other = other.record()
        self.device.raw_stream_wait(self.handle, other.handle)

    def close(self) -> None:
        """Finishes the work, and destroys the stream unless it was borrowed."""
        if self is self.device.default_stream:
            raise InvalidArgumentError("the device's default stream cannot be closed")
        self.synchronize()
        self._retire()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Stream {self.handle:#x} on {self.device}>"
