"""A typed, strided view of device memory."""

from __future__ import annotations

from typing import Any, Self

import numpy

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.runtime import captures, dlpack, exports
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.views import Viewable

_OVERLAP_EFFORT = 100_000


class _Exporter:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def array_at(pointer: int, spec: TensorSpec, owner: object, read_only: bool = False) -> Array:
    """A NumPy array over an address, which keeps `owner` alive."""
    if not spec.size:
        return numpy.empty(spec.shape, spec.dtype)
    itemsize = spec.dtype.itemsize
    interface = {
        "version": 3,
        "data": (pointer, read_only),
        "shape": spec.shape,
        "strides": tuple(step * itemsize for step in spec.strides),
        "typestr": f"u{itemsize}",  # the array interface lacks bfloat16
    }
    return numpy.asarray(_Exporter(interface, owner)).view(spec.dtype)


def may_overlap(pointer: int, spec: TensorSpec, other_pointer: int, other: TensorSpec) -> bool:
    (low, high), (other_low, other_high) = spec.extent, other.extent
    distance = other_pointer - pointer
    if high <= distance + other_low or distance + other_high <= low:
        return False
    # NumPy solves this from addresses and strides alone, without reading the memory.
    arrays = array_at(pointer, spec, None), array_at(other_pointer, other, None)
    return numpy.may_share_memory(*arrays, max_work=_OVERLAP_EFFORT)  # type: ignore


class Tensor(Viewable):
    """A typed, strided view of device memory.

    Operations return tensors, and so do `Device.to_device`, `empty`, `zeros`, `full`, `wrap` and
    `as_tensor`. Indexing, `permute`, `reshape` and `broadcast_to` give views and never copy.
    Other libraries can share one through DLPack, and on CUDA through `__cuda_array_interface__`.

    Attributes:
        spec: The `TensorSpec`: shape, type and strides.
        device: The device that it is on.
        pointer: The address of the first element.
        memory: The `DeviceMemory` that it shares with its views.
    """

    __slots__ = ("__weakref__", "device", "memory", "pointer", "spec")

    def __init__(self, memory: DeviceMemory, spec: TensorSpec, pointer: int) -> None:
        self.memory = memory
        self.device = memory.device
        self.spec = spec
        self.pointer = pointer

    def _view(self, shape: Shape, strides: Shape | None, byte_offset: int = 0) -> Self:
        pointer = self.pointer + byte_offset
        spec = TensorSpec(shape, self.dtype, strides, aligned=pointer % self.device.alignment == 0)
        spec.check_countable()
        return type(self)(self.memory, spec, pointer)

    def numpy(self) -> Array:
        """Waits for the stream that wrote this tensor, and copies it to the host.

        Returns:
            A new packed array with the tensor's shape, type and layout.

        Raises:
            CaptureError: A graph is being captured.
            OutOfMemoryError: The host has no room for the copy.
        """
        return self.device.to_host(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A view of a host tensor, so that `numpy.asarray(tensor)[...] = ...` writes to it."""
        if not self.device.is_host:
            raise InvalidArgumentError(f"the tensor is on {self.device}; copy it with .numpy()")
        if captures.recorders:
            captures.refuse("the host's use of a tensor", self.device.default_stream)
        return numpy.array(self._array(), dtype=dtype, copy=copy)

    def _array(self) -> Array:
        return array_at(self.pointer, self.spec, self.memory, self.memory.read_only)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports the tensor. The consumer's `stream` waits for our work on it so far."""
        device = self.device.dlpack_device
        if dl_device not in (None, device) or (copy and not self.device.is_host):
            raise BufferError(f"a tensor on {self.device} cannot be copied by DLPack; use .numpy()")
        exports.prepare_dlpack(self, stream)
        return dlpack.lend(self._array().copy() if copy else self._array(), device, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return exports.cuda_array_interface(self)

    def overlaps(self, other: Tensor) -> bool:
        """Whether any byte belongs to both. Interleaved slices of one buffer do not overlap."""
        return may_overlap(self.pointer, self.spec, other.pointer, other.spec)

    def __repr__(self) -> str:
        packed = self.spec.is_packed(self.layout)
        order = self.layout if packed else f"strides {self.strides}"
        return f"<Tensor {self.shape} {self.dtype} {order} on {self.device}>"


def upload_repeated(tensor: Tensor, values: Array, stream: Stream) -> None:
    """Fills the tensor's memory, gaps included, with these values over and over."""
    (low, high), pattern = tensor.spec.extent, values.astype(tensor.dtype)
    for at in range(low, high, pattern.nbytes or 1):
        nbytes = min(pattern.nbytes, high - at)
        tensor.device.raw_upload(tensor.pointer + at, pattern.ctypes.data, nbytes, stream.handle)
