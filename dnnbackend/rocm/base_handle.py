"""What a handle of MIOpen and one of rocBLAS share, since the first holds one of the second."""

import contextlib
from collections.abc import Iterator, Mapping

from dnnbackend.errors import OutOfMemoryError
from dnnbackend.gpu.handle import SharedHandle
from dnnbackend.gpu.library import Owned
from dnnbackend.interrupts import ensuring
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.rocm import install
from dnnbackend.rocm.device import HipDevice
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.dtypes import uint8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Event, Stream
from dnnbackend.runtime.tensor import Tensor

_STREAM_ORDERED_ROCBLAS = (5, 1)  # older ones keep one workspace in the handle


class BaseHandle(SharedHandle):
    """Between calls it rests on a stream that is never destroyed.

    To leave a stream, rocBLAS asks HIP about it, and HIP 7 does not check that it still exists.
    """

    device: HipDevice

    def __init__(
        self, device: HipDevice, owned: Owned, stream: Stream | None, allocator: Allocator
    ) -> None:
        super().__init__(device, owned, stream)
        self.allocator = allocator
        self._has_one_workspace = install.load().rocblas_version < _STREAM_ORDERED_ROCBLAS
        self._workspace_free: Stream | Event = device.default_stream

    @contextlib.contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        resting = self.device.default_stream if stream.handle else stream  # the null stream lasts
        with self._lock, ensuring(lambda: self._switch_to(resting)):
            self._switch_to(stream)
            yield

    @contextlib.contextmanager
    def multiplying(self, stream: Stream) -> Iterator[None]:
        """Like `on`, for a call that may reach rocBLAS, where streams share a workspace."""
        with self.on(stream):
            if stream.is_capturing:
                # A graph can wait for nothing outside it. And rocBLAS may allocate, as when an RNN
                # first meets this stream, which is no part of the graph.
                with self.device.beside_captures():
                    yield
            elif self._has_one_workspace:
                stream.wait(self._workspace_free)
                with ensuring(lambda: self._note_workspace_use(stream)):
                    yield
            else:
                yield

    def _note_workspace_use(self, stream: Stream) -> None:
        self._workspace_free = stream if stream is self.device.default_stream else stream.record()

    def launch(self, enqueue: Launch, multiplies: bool = False) -> Launch:
        """A launch that calls `enqueue` with the handle on the call's stream."""
        hold = self.multiplying if multiplies else self.on

        def launch(call: Call) -> None:
            with hold(call.stream):
                enqueue(call)

        return launch

    def spares(self, specs: Mapping[str, TensorSpec]) -> dict[str, Tensor]:
        """Operands for a trial run on the default stream. Zeros are valid as any of them."""
        device, spares = self.device, {}
        for name, spec in specs.items():
            spares[name] = spare = device.empty(spec, allocator=self.allocator)
            low, high = spec.extent
            if high > low:
                stream = device.default_stream.handle
                device.call("MemsetAsync", spare.pointer + low, 0, high - low, stream)
        return spares

    def rehearsed(
        self, problem: Problem, enqueue: Launch, scratch_bytes: int = 0, multiplies: bool = False
    ) -> Launch:
        """A launch, after one run on spare memory, for functions that compile when first called."""
        specs = {**problem.operands, "scratch": TensorSpec([scratch_bytes], uint8)}
        launch = self.launch(enqueue, multiplies)
        # Without the memory, the first launch compiles instead.
        with contextlib.suppress(OutOfMemoryError):
            given = {**dict.fromkeys(problem.signature.inputs), **self.spares(specs)}
            with self.planning():
                values = problem.launch_values({})
                launch(Call(**given, **values, stream=self.device.default_stream))
        return launch
