"""Shares a vendor library's handle, which has one stream at a time and is not thread-safe."""

import abc
import contextlib
from collections.abc import Iterator

from dnnbackend.binding import Owned, refusals
from dnnbackend.errors import LibraryError
from dnnbackend.gpu.device import GpuDevice
from dnnbackend.locks import new_lock
from dnnbackend.runtime.stream import Stream


class SharedHandle(abc.ABC):
    """A handle guarded by a lock. Calls only enqueue, so work on different streams still overlaps.

    ctypes accepts it in place of the library's handle.
    """

    def __init__(self, device: GpuDevice, owned: Owned, stream: Stream | None = None) -> None:
        """`stream` is the one that the handle was created on."""
        self.device = device
        self._owned = owned
        self._as_parameter_ = owned._as_parameter_
        self._lock = new_lock()
        self._stream_serial = stream and stream.serial

    @abc.abstractmethod
    def _set_stream(self, stream: int) -> None: ...

    @abc.abstractmethod
    def _is_refusal(self, error: LibraryError) -> bool: ...

    def _switch_to(self, stream: Stream) -> None:
        if stream.serial != self._stream_serial:  # MIOpen queries the device at every switch
            self._stream_serial = None  # stays unknown if the next call is interrupted
            self._set_stream(stream.handle)
            self._stream_serial = stream.serial

    @contextlib.contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        """Locks the handle, and directs its work to `stream`.

        It also makes the device current, since a caller may list or prepare runners outside a plan.
        """
        self.device.ensure_context()
        with self._lock, self.device.made_current():
            self._switch_to(stream)
            yield

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        """Locks the handle for queries and compiling. Refusals become `UnsupportedError`."""
        # Use the default stream: that of the last call may have been destroyed.
        with self.on(self.device.default_stream), refusals(self._is_refusal):
            yield
