"""Serves MIOpen's own allocations from one of our allocators."""

import contextlib
from collections.abc import Iterator
from typing import Any

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.rocm.api import AllocatorFunction, DeallocatorFunction
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.memory import DeviceMemory


class AllocatorCallbacks:
    """MIOpen expects hipMalloc and hipFree, which are not stream-ordered, so both synchronise."""

    def __init__(self, device: GpuDevice, allocator: Allocator) -> None:
        self._device, self._allocator = device, allocator
        self._allocations: dict[int, DeviceMemory] = {}
        self._errors: list[BaseException] = []  # no exception can pass through C

    def c_functions(self) -> tuple[Any, Any]:
        """The function pointers for `miopenSetAllocator`. They must outlive the handle."""
        return AllocatorFunction(self._allocate), DeallocatorFunction(self._deallocate)

    @contextlib.contextmanager
    def reraising_errors(self) -> Iterator[None]:
        """Raises a callback's exception, instead of the status that MIOpen turned it into."""
        self._errors.clear()
        try:
            yield
        finally:
            if self._errors:
                raise self._errors.pop()

    def _allocate(self, context: None, nbytes: int) -> int | None:
        stream = self._device.default_stream
        try:
            memory = DeviceMemory.allocate(self._allocator, nbytes, stream)
            stream.synchronize()
        except BaseException as error:
            self._errors[:] = [error]
            return None
        self._allocations[memory.pointer] = memory
        return memory.pointer

    def _deallocate(self, context: None, pointer: int) -> None:
        try:
            memory = self._allocations.pop(pointer)
            self._device.synchronize()
            memory.release()
        except BaseException as error:
            self._errors[:] = [error]
