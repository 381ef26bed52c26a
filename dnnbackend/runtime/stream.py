"""Streams, which are queues of device work, and events, which mark points in them."""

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
_open_serials: set[int] = set()  # of open streams; faster to check than their finalizers
_LEGACY = 1  # the handle of the legacy default stream, which is the same as the null stream

_Holds = dict[int, Lock]  # one lock for each thread; see `Stream._hold`
_Result = TypeVar("_Result")


class Event:
    """A point in a stream's work, made by `Stream.record`.

    It completes when all work that was enqueued on the stream before it is done.
    """

    def __init__(self, stream: Stream, timing: bool) -> None:
        self.device = device = stream.device
        self.timing = timing
        self.handle = device.raw_event_create(timing)
        weakref.finalize(self, device.raw_event_destroy, self.handle).atexit = False
        device.raw_event_record(self.handle, stream.handle)

    def synchronize(self) -> None:
        """Blocks until the event has completed.

        Raises:
            CaptureError: This thread is capturing a graph.
        """
        captures.refuse("a wait on the host", self.device.default_stream)
        self.device.raw_event_synchronize(self.handle)

    def seconds_since(self, start: Event) -> float:
        """Waits for both events, and returns the device's time from `start` to this one.

        Args:
            start: An earlier event on the same device.

        Returns:
            The time in seconds.

        Raises:
            InvalidArgumentError: `start` is not an event on this device, or one of the two was
                recorded without `timing=True`.
            CaptureError: This thread is capturing a graph.
        """
        if not (isinstance(start, Event) and start.device is self.device):
            raise InvalidArgumentError(f"start must be an event on {self.device}, not {start!r}")
        if not (self.timing and start.timing):
            raise InvalidArgumentError("both events must come from record(timing=True)")
        start.synchronize()
        self.synchronize()
        return self.device.raw_event_seconds(start.handle, self.handle)


def _retire(device: Device, handle: int, serial: int, owned: bool, holds: _Holds) -> None:
    _open_serials.remove(serial)
    for hold in list(holds.values()):  # wait for threads that are still using the handle
        with hold:
            pass
    captures.defer_until_capture_ends(_destroy, device, handle, serial, owned)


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
    """Blocks until the streams' work is done, and keeps `needs` alive until then."""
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
    """`order_after` for a caller that holds `stream` open, so `close` waits for this work."""
    if other.exchange_handle == stream.exchange_handle:
        return
    with other._hold():
        if other.closed:
            return
        if (stream.shared or other.shared) and stream.is_capturing != other.is_capturing:
            if other.is_capturing:
                raise captures.refusal(f"work on {stream}, which needs that of {other}")
            # A graph cannot depend on work outside it, so wait for that work on the host now.
            return finish([other])
        event = Event(other, timing=False)
        stream.device.raw_stream_wait(stream.handle, event.handle)


def on_stream_or_default(
    stream: Stream, work: Callable[[Stream], _Result], after: Iterable[Stream] = ()
) -> _Result:
    """Calls `work` with `stream` held open, or with the default stream if `stream` is closed.

    The chosen stream first waits for the streams in `after`.
    """
    with stream._hold():
        chosen = stream.device.default_stream if stream.closed else stream
        for other in after:
            _order_held_after(chosen, other)
        return work(chosen)


def download(stream: Stream, host_address: int, pointer: int, nbytes: int) -> None:
    """Copies to the host. It waits even if interrupted, since the caller then frees the buffer."""
    device = stream.device
    always(
        lambda: device.raw_download(host_address, pointer, nbytes, stream.handle),
        lambda: device.raw_stream_synchronize(stream.handle),
    )


class Stream:
    """A queue of device work, which runs in the order that it was enqueued.

    Get one from `Device.create_stream` or `Device.wrap_stream`, and pass it to a call as
    `stream=`. A `with` block closes it.

    Attributes:
        device: The device that it belongs to.
        handle: The vendor's stream handle, as an integer.
    """

    def __init__(self, device: Device, handle: int, *, owned: bool, owner: object = None) -> None:
        self.device = device
        self.handle = handle
        self.serial = next(_serials)  # an id that, unlike a handle, is never reused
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
        """This thread's lock that keeps an open stream's handle valid. Check `closed` under it.

        A tensor remembers its streams, so one thread may use a stream that another is closing.
        Each thread has its own lock, so only closing ever has to wait.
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
        """The handle as DLPack and `__cuda_array_interface__` encode it: on CUDA, 0 becomes 1."""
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
        """Whether the stream was closed, by `close` or by the garbage collector.

        The collector may finalize a stream before the memory that still refers to it.
        """
        return self.serial not in _open_serials

    def check_usable(self, device: Device) -> None:
        if self.device is not device:
            raise InvalidArgumentError(f"stream belongs to {self.device}, not to {device}")
        if self.closed:
            raise InvalidArgumentError("stream is closed")

    def synchronize(self) -> None:
        """Blocks until all work enqueued so far is done.

        Raises:
            CaptureError: This thread, or a framework on this stream, is capturing a graph.
        """
        captures.refuse("a wait on the host", self)
        finish([self])

    def record(self, *, timing: bool = False) -> Event:
        """Returns an event that completes when all work enqueued so far is done.

        Args:
            timing: Whether the event records the time, which `Event.seconds_since` needs.

        Raises:
            InvalidArgumentError: The stream is closed.
        """
        self.check_usable(self.device)
        return Event(self, timing)

    def wait(self, other: Stream | Event) -> None:
        """Makes this stream's later work wait for `other`, without blocking the host.

        Args:
            other: An event, or a stream, which stands for its work enqueued so far.

        Raises:
            InvalidArgumentError: This stream is closed, or `other` is not a stream or an event
                on the same device.
            CaptureError: A framework is capturing the stream `other`, but not this one.
        """
        self.check_usable(self.device)
        if not (isinstance(other, Stream | Event) and other.device is self.device):
            raise InvalidArgumentError(f"other must be a stream or an event on {self.device}")
        if isinstance(other, Stream):
            order_after(self, other)
        else:
            self.device.raw_stream_wait(self.handle, other.handle)

    def close(self) -> None:
        """Waits for the stream's work, frees its cached memory, and destroys it if we created it.

        Closing it again does nothing.

        Raises:
            InvalidArgumentError: This is the device's default stream.
            CaptureError: This thread, or a framework on this stream, is capturing a graph.
        """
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
