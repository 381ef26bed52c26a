"""A cuDNN handle that threads and streams may share."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from dnnbackend.cuda.bindings import Cudnn, is_refusal
from dnnbackend.cuda.device import CudaDevice
from dnnbackend.gpu.library import Owned, refusals
from dnnbackend.runtime.stream import Stream


class Handle(Owned):
    """Calls take turns, because neither a handle nor an execution plan is safe across threads.

    A call only enqueues, so work on different streams still overlaps on the GPU.
    """

    __slots__ = ("_lock", "_stream_serial", "cudnn", "device")

    def __init__(self, cudnn: Cudnn, device: CudaDevice) -> None:
        create, destroy = device.bound(cudnn.cudnnCreate), device.bound(cudnn.cudnnDestroy)
        device.ensure_context()
        super().__init__("cudnn handle", create, destroy)
        self.cudnn = cudnn
        self.device = device
        self._lock = threading.RLock()
        self._stream_serial: int | None = None

    def enqueue(self, stream: Stream, function: Callable[..., None], *arguments: Any) -> None:
        """Calls a function whose first argument is the handle."""
        self.device.ensure_context()
        with self._lock:
            if stream.serial != self._stream_serial:
                self._set_stream(stream)
            function(self.address, *arguments)

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        """Holds the handle, and turns cuDNN's refusals into `UnsupportedError`."""
        self.device.ensure_context()
        with self._lock:
            self._set_stream(self.device.default_stream)  # the last one may be gone by now
            with refusals(is_refusal):
                yield

    def _set_stream(self, stream: Stream) -> None:
        self.cudnn.cudnnSetStream(self.address, stream.handle)
        self._stream_serial = stream.serial
