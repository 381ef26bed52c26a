"""The CPU as a device. Its launches are synchronous."""

import ctypes
import functools
import itertools
import time

import numpy

from dnnbackend.errors import InvalidArgumentError, OutOfMemoryError
from dnnbackend.runtime import captures
from dnnbackend.runtime.allocator import ALIGNMENT
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.dlpack import DeviceType
from dnnbackend.runtime.dtypes import Array, DType, as_dtype
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor


@functools.lru_cache(maxsize=1024)
def _array_spec(shape: Shape, dtype: DType, byte_strides: Shape) -> TensorSpec:
    strides = [step // dtype.itemsize for step in byte_strides]
    return TensorSpec(shape, as_dtype("its dtype", dtype), strides)


class HostDevice(Device):
    """Takes NumPy arrays, and other libraries' CPU tensors, as operands without a copy."""

    is_host = True
    alignment = 1
    dlpack_types = (DeviceType.CPU, DeviceType.CUDA_HOST, DeviceType.ROCM_HOST)

    def __init__(self) -> None:
        self._blocks: dict[int, Array] = {}
        self._event_times: dict[int, float] = {}
        self._handles = itertools.count(1)
        super().__init__("host", 0, "CPU")

    def as_tensor(
        self, operand: object, name: str = "the operand", *, stream: Stream | None = None
    ) -> Tensor:
        # NumPy arrays bypass DLPack, through which NumPy cannot export bfloat16.
        if not isinstance(array := operand, numpy.ndarray):
            return super().as_tensor(operand, name, stream=stream)
        try:
            spec = _array_spec(array.shape, array.dtype, array.strides)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{name} cannot be used on {self}: {error}") from None
        if not array.flags.aligned:
            raise InvalidArgumentError(f"{name} has misaligned elements; pass a copy of it")
        pointer, (low, high) = array.ctypes.data, spec.extent
        memory = DeviceMemory(self, pointer + low, high - low, array, not array.flags.writeable)
        return Tensor(memory, spec, pointer)

    def synchronize(self) -> None:
        captures.refuse("a wait on the host")

    def raw_allocate(self, nbytes: int) -> int:
        try:
            block = numpy.empty(nbytes + ALIGNMENT, numpy.uint8)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(nbytes, str(self)) from None
        pointer = block.ctypes.data + -block.ctypes.data % ALIGNMENT
        self._blocks[pointer] = block
        return pointer

    def raw_free(self, pointer: int) -> None:
        del self._blocks[pointer]

    def raw_upload(self, pointer: int, host_address: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(pointer, host_address, nbytes)

    def raw_download(self, host_address: int, pointer: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(host_address, pointer, nbytes)

    def raw_stream_create(self) -> int:
        return next(self._handles)

    def raw_stream_destroy(self, stream: int) -> None:
        pass

    def raw_stream_synchronize(self, stream: int) -> None:
        pass

    def raw_stream_wait(self, stream: int, event: int) -> None:
        pass

    def raw_event_create(self, timing: bool) -> int:
        return next(self._handles)

    def raw_event_destroy(self, event: int) -> None:
        self._event_times.pop(event, None)

    def raw_event_record(self, event: int, stream: int) -> None:
        self._event_times[event] = time.perf_counter()

    def raw_event_synchronize(self, event: int) -> None:
        pass

    def raw_event_seconds(self, start: int, end: int) -> float:
        return self._event_times[end] - self._event_times[start]


HOST = HostDevice()
