"""Queues of device work, and marks in them."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self, TypeVar

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.interrupts import always
from dnnbackend.locks import Lock, new_lock
from dnnbackend.runtime import captures

if TYPE_CHECKING:
    from dnnbackend.runtime.device import Device

_serials = itertools.count()
_open_serials: set[int] = set()  # of streams not closed: quicker to ask than their finalizers
_LEGACY = 1  # the null stream's other name

_Holds = dict[int, Lock]  # by thread
_Result = TypeVar("_Result")


class Event:
    """A point in a stream's work. `Stream.record` makes one."""

    def __init__(self, stream: Stream, timing: bool) -> None:
        self.device = device = stream.device
        self.timing = timing
        self.handle = device.raw_event_create(timing)
        weakref.finalize(self, device.raw_event_destroy, self.handle).atexit = False
        device.raw_event_record(self.handle, stream.handle)

    def synchronize(self) -> None:
        captures.refuse("a wait on the host", self.device.default_stream)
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


def _retire(device: Device, handle: int, serial: int, owned: bool, holds: _Holds) -> None:
    _open_serials.remove(serial)
    for hold in list(holds.values()):  # other threads may have found it open a moment ago
        with hold:
            pass
    captures.afterwards(_destroy, device, handle, serial, owned)


def _destroy(device: Device, handle: int, serial: int, owned: bool) -> None:
    if owned:
        device.raw_stream_synchronize(handle)
    device.trim_pools(serial)
    if owned:
        for wrapper in captures.watched():  # a framework may have handed our own stream back
            if (wrapper.device, wrapper.handle) == (device, handle):
                wrapper._retire()
        device.raw_stream_destroy(handle)


def finish(streams: Iterable[Stream], *needs: object) -> None:
    """Waits for the streams. Their work `needs` some objects, which stay alive until then."""
    for stream in streams:
        with stream._hold():
            if not stream.closed:
                stream.device.raw_stream_synchronize(stream.handle)


def order_after(stream: Stream, other: Stream) -> None:
    """`stream.wait(other)`, for streams that another thread may be closing.

    A closed stream has finished its work and gets no more, so it needs no ordering.
    """
    with stream._hold():
        if not stream.closed:
            _order_held_after(stream, other)


def _order_held_after(stream: Stream, other: Stream) -> None:
    """`stream` was open when it was held, so closing it waits for what is enqueued here."""
    if other.exchange_handle == stream.exchange_handle:
        return
    with other._hold():
        if other.closed:
            return
        if (stream.shared or other.shared) and stream.is_capturing != other.is_capturing:
            if other.is_capturing:
                raise captures.refusal(f"work on {stream}, which needs that of {other}")
            # A graph cannot wait for work outside it, so that work is finished before it.
            return finish([other])
        event = Event(other, timing=False)
        stream.device.raw_stream_wait(stream.handle, event.handle)


def on_stream_or_default(
    stream: Stream, work: Callable[[Stream], _Result], after: Iterable[Stream] = ()
) -> _Result:
    """Calls `work` with `stream`, whose handle lasts meanwhile, or with the default one."""
    with stream._hold():
        chosen = stream.device.default_stream if stream.closed else stream
        for other in after:
            _order_held_after(chosen, other)
        return work(chosen)


def download(stream: Stream, host_address: int, pointer: int, nbytes: int) -> None:
    """Copies to the host. It waits even when interrupted, as the caller then frees the target."""
    device = stream.device
    always(
        lambda: device.raw_download(host_address, pointer, nbytes, stream.handle),
        lambda: device.raw_stream_synchronize(stream.handle),
    )


class Stream:
    """Runs work in the order it was enqueued. Made by `create_stream` or `wrap_stream`."""

    def __init__(self, device: Device, handle: int, *, owned: bool, owner: object = None) -> None:
        self.device = device
        self.handle = handle
        self.serial = next(_serials)  # unlike a handle, never used again
        self._owner = owner
        self.shared = False  # whether a capture may begin on it without our being told
        self._holds: _Holds = {}
        _open_serials.add(self.serial)
        self._retire = weakref.finalize(
            self, _retire, device, handle, self.serial, owned, self._holds
        )
        self._retire.atexit = False
        if not owned and handle > _LEGACY:  # the null stream cannot be captured
            captures.watch(self)

    def _hold(self) -> Lock:
        """Take this before asking `closed`: if the stream is open, its handle lasts until release.

        A tensor remembers its streams, so one thread can come to use a stream that another is
        closing. Each thread has a lock of its own, and only `close` ever waits for one.
        """
        thread = threading.get_ident()
        return self._holds.get(thread) or self._holds.setdefault(thread, new_lock())

    @property
    def is_capturing(self) -> bool:
        """Whether a framework is capturing this stream's work into a graph."""
        if not self.shared:
            return False
        with self._hold():
            return not self.closed and self.device.raw_stream_is_capturing(self.handle)

    @property
    def exchange_handle(self) -> int:
        """The handle as DLPack and the array interface write it: on CUDA, 0 is forbidden."""
        return self.handle or (_LEGACY if self.device.is_cuda else 0)

    @property
    def __cuda_stream__(self) -> Callable[[], tuple[int, int]]:
        if not self.device.is_cuda:
            raise AttributeError(f"__cuda_stream__ is for CUDA, not for {self.device}")
        self.check_usable(self.device)
        if self.handle > _LEGACY:
            captures.watch(self)
        return lambda: (0, self.handle)

    @property
    def closed(self) -> bool:
        """Also for one that the garbage collector retired before the memory that it last used."""
        return self.serial not in _open_serials

    def check_usable(self, device: Device) -> None:
        if self.device is not device:
            raise InvalidArgumentError(f"stream belongs to {self.device}, not to {device}")
        if self.closed:
            raise InvalidArgumentError("stream is closed")

    def synchronize(self) -> None:
        """Blocks until all work so far is done."""
        captures.refuse("a wait on the host", self)
        finish([self])

    def record(self, *, timing: bool = False) -> Event:
        self.check_usable(self.device)
        return Event(self, timing)

    def wait(self, other: Stream | Event) -> None:
        """Makes later work wait for an event, or for another stream's work so far."""
        self.check_usable(self.device)
        if not (isinstance(other, Stream | Event) and other.device is self.device):
            raise InvalidArgumentError(f"other must be a stream or an event on {self.device}")
        if isinstance(other, Stream):
            order_after(self, other)
        else:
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
