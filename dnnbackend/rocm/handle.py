"""MIOpen's handle, which holds its compiled kernels and the stream that it works on."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from dnnbackend.errors import LibraryError, OutOfMemoryError
from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.handle import SharedHandle
from dnnbackend.gpu.library import Library, Owned
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.rocm.api import Status
from dnnbackend.rocm.lender import Lender
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.dtypes import uint8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor

# Any exception within MIOpen, such as a solver's objection to a type, becomes UNKNOWN_ERROR.
_REFUSALS = (Status.NOT_IMPLEMENTED, Status.UNSUPPORTED_OP, Status.UNKNOWN_ERROR)


def _destroy(miopen: Library, device: GpuDevice, address: int) -> None:
    try:
        device.synchronize()  # the handle's kernels are unloaded with it
        miopen.miopenSetStream(address, device.default_stream.handle)  # its last may be gone
    finally:
        miopen.miopenDestroy(address)


class Handle(SharedHandle):
    """It lives as long as any launch made from it."""

    def __init__(
        self, miopen: Library, device: GpuDevice, allocator: Allocator, deterministic: bool
    ) -> None:
        self.miopen = miopen
        self.allocator = allocator
        self.deterministic = deterministic
        self.launches_made = 0  # MIOpen keeps the kernels of each until the handle is destroyed
        self._lender = lender = Lender(device, allocator)
        callbacks = lender.callbacks()
        stream = device.default_stream
        owned = device.bound(Owned)(
            "miopenHandle",
            lambda new: miopen.miopenCreateWithStream(new, stream.handle),
            device.bound(partial(_destroy, miopen, device)),
            callbacks,
        )
        miopen.miopenSetAllocator(owned, *callbacks, None)
        super().__init__(device, owned, stream)

    def renewed(self) -> "Handle":
        """Another with the same settings, and nothing in its caches."""
        return Handle(self.miopen, self.device, self.allocator, self.deterministic)

    def create(self, kind: str, *settings: Any) -> Owned:
        """An object from `miopenCreate<kind>`, which keeps its settings alive."""
        create = getattr(self.miopen, f"miopenCreate{kind}")
        destroy = getattr(self.miopen, f"miopenDestroy{kind}")
        return Owned(f"miopen{kind}", lambda new: create(new, *settings), destroy, *settings)

    def _set_stream(self, stream: int) -> None:
        self.miopen.miopenSetStream(self, stream)

    def _is_refusal(self, error: LibraryError) -> bool:
        return error.status in _REFUSALS

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        with super().planning(), self._lender.raising():
            yield

    def launch(self, enqueue: Launch) -> Launch:
        """A launch that calls `enqueue` with the handle on the call's stream."""
        self.launches_made += 1

        def launch(call: Call) -> None:
            with self._lock:
                self._switch_to(call.stream)
                enqueue(call)

        return launch

    def spare(self, spec: TensorSpec) -> Tensor:
        """Memory for a trial run."""
        return self.device.empty(spec, allocator=self.allocator)

    def rehearsed(self, problem: Problem, enqueue: Launch, scratch_bytes: int = 0) -> Launch:
        """The same, after one run on spare memory, for functions that compile when first called."""
        specs = {**problem.operands, "scratch": TensorSpec([scratch_bytes], uint8)}
        stream = self.device.default_stream
        # Without the memory, the first launch compiles instead.
        with contextlib.suppress(OutOfMemoryError):
            spares = {name: self.spare(spec) for name, spec in specs.items()}
            with self.planning():
                given = {**dict.fromkeys(problem.signature.inputs), **spares}
                enqueue(Call(**given, **problem.launch_values({}), stream=stream))
        return self.launch(enqueue)
