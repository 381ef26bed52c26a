"""A vendor library's handle, which works on one stream at a time and is not safe across threads."""

import abc
import contextlib
from collections.abc import Iterator

from dnnbackend.errors import LibraryError
from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.library import Owned, refusals
from dnnbackend.locks import new_lock
from dnnbackend.runtime.stream import Stream


class SharedHandle(abc.ABC):
    """Calls take turns. They only enqueue, so work on different streams still overlaps.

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
            self._stream_serial = None  # unknown, if an interrupt comes before it is noted
            self._set_stream(stream.handle)
            self._stream_serial = stream.serial

    @contextlib.contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        """Holds the handle, with its work going to `stream`."""
        self.device.ensure_context()
        with self._lock:
            self._switch_to(stream)
            yield

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        """For queries and compiling. The library's refusals become `UnsupportedError`."""
        # The stream of the last call may be gone by now.
        with self.on(self.device.default_stream), refusals(self._is_refusal):
            yield
