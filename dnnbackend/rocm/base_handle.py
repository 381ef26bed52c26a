"""The base class of MIOpen's and rocBLAS's handles. An MIOpen handle contains a rocBLAS one."""

import contextlib
from collections.abc import Iterator, Mapping

from dnnbackend.binding import Owned
from dnnbackend.errors import OutOfMemoryError
from dnnbackend.gpu.handle import SharedHandle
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
    """A handle that switches to a stream that is never destroyed after each call.

    When it changes streams, rocBLAS queries the old one, and HIP 7 does not check that it exists.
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
        # The null stream is never destroyed either, so the handle can stay on it.
        idle_stream = self.device.default_stream if stream.handle else stream
        with self._lock, self.device.made_current(), ensuring(lambda: self._switch_to(idle_stream)):
            self._switch_to(stream)
            yield

    @contextlib.contextmanager
    def on_for_rocblas(self, stream: Stream) -> Iterator[None]:
        """Like `on`, for a call that may use rocBLAS, whose workspace streams may share."""
        with self.on(stream):
            if stream.is_capturing:
                # A graph cannot wait for work outside it, so do not wait for the workspace. Allow
                # rocBLAS to allocate outside the graph, as on an RNN's first use of this stream.
                with self.device.beside_captures():
                    yield
            elif self._has_one_workspace:
                stream.wait(self._workspace_free)
                with ensuring(lambda: self._record_workspace_use(stream)):
                    yield
            else:
                yield

    def _record_workspace_use(self, stream: Stream) -> None:
        self._workspace_free = stream if stream is self.device.default_stream else stream.record()

    def launch(self, enqueue: Launch, uses_rocblas: bool = False) -> Launch:
        """A launch that calls `enqueue` with the handle on the call's stream."""
        hold = self.on_for_rocblas if uses_rocblas else self.on

        def launch(call: Call) -> None:
            with hold(call.stream):
                enqueue(call)

        return launch

    def spares(self, specs: Mapping[str, TensorSpec]) -> dict[str, Tensor]:
        """Dummy operands for a warm-up on the default stream. Zeros are valid for any operand."""
        device, spares = self.device, {}
        for name, spec in specs.items():
            spares[name] = spare = device.empty(spec, allocator=self.allocator)
            low, high = spec.extent
            if high > low:
                stream = device.default_stream.handle
                device.call("MemsetAsync", spare.pointer + low, 0, high - low, stream)
        return spares

    def warmed_up(
        self, problem: Problem, enqueue: Launch, scratch_bytes: int = 0, uses_rocblas: bool = False
    ) -> Launch:
        """Like `launch`, but runs it once on dummy operands, so that its kernels compile now."""
        specs = {**problem.operands, "scratch": TensorSpec([scratch_bytes], uint8)}
        launch = self.launch(enqueue, uses_rocblas)
        # If there is no memory for the warm-up, the first real launch compiles instead.
        with contextlib.suppress(OutOfMemoryError):
            given = {**dict.fromkeys(problem.op.inputs), **self.spares(specs)}
            with self.planning():
                values = problem.launch_values({})
                launch(Call(**given, **values, stream=self.device.default_stream))
        return launch
