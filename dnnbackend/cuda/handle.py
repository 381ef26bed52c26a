"""A cuDNN handle that threads and streams may share."""

from collections.abc import Callable
from typing import Any

from dnnbackend.binding import Owned
from dnnbackend.cuda.bindings import Cudnn, is_refusal
from dnnbackend.cuda.device import CudaDevice
from dnnbackend.errors import LibraryError
from dnnbackend.gpu.handle import SharedHandle
from dnnbackend.runtime.stream import Stream


class Handle(SharedHandle):
    """A cuDNN handle. Its lock also guards execution plans, which are not thread-safe."""

    device: CudaDevice

    def __init__(self, cudnn: Cudnn, device: CudaDevice) -> None:
        create, destroy = device.bound(cudnn.cudnnCreate), device.bound(cudnn.cudnnDestroy)
        device.ensure_context()
        super().__init__(device, owned := Owned("cudnn handle", create, destroy))
        self.cudnn = cudnn
        self.address = owned.address
        self._execute, self._argument = cudnn.bare("cudnnBackendExecute"), owned.argument

    def _set_stream(self, stream: int) -> None:
        self.cudnn.cudnnSetStream(self.address, stream)

    def _is_refusal(self, error: LibraryError) -> bool:
        return is_refusal(error)

    def enqueue(self, stream: Stream, function: Callable[..., None], *arguments: Any) -> None:
        """Calls `function(handle, *arguments)` under the lock, with its work going to `stream`."""
        self.device.ensure_context()
        with self._lock:
            self._switch_to(stream)
            function(self.address, *arguments)

    def execute(self, stream: Stream, plan: Owned, pack: Owned) -> None:
        """A fast path of `enqueue` for `cudnnBackendExecute`, the commonest call: half the cost."""
        self.device.ensure_context()
        with self._lock:
            if stream.serial != self._stream_serial:
                self._switch_to(stream)
            if status := self._execute(self._argument, plan.argument, pack.argument):
                raise self.cudnn.error("cudnnBackendExecute", status)
