"""What a piece of hardware must offer, and the tensors and streams built on that."""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy

from dnnbackend.arguments import as_instance, as_int
from dnnbackend.errors import InvalidArgumentError, OutOfMemoryError
from dnnbackend.locks import cached_property, new_lock
from dnnbackend.runtime import captures, graph, imports
from dnnbackend.runtime.allocator import Allocator, CachingAllocator
from dnnbackend.runtime.dlpack import DeviceType
from dnnbackend.runtime.dtypes import Array, as_dtype, store, uint8
from dnnbackend.runtime.exports import Quarantine
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.spec import Layout, TensorSpec
from dnnbackend.runtime.stream import Stream, download, on_stream_or_default
from dnnbackend.runtime.tensor import Tensor, array_at

_Function = TypeVar("_Function", bound=Callable[..., Any])

_CUDA_STREAMS_KEPT = 64
_wrapping = new_lock()


class Cache(Protocol):
    def clear(self) -> None: ...


def names_a_simulator(device_name: str) -> bool:
    return "(simulated)" in device_name


def _host_buffer(spec: TensorSpec) -> Array:
    """A new array with the strides of a packed spec."""
    try:
        flat = numpy.empty(spec.size, spec.dtype)
    except (MemoryError, ValueError):
        raise OutOfMemoryError(spec.nbytes, "the host") from None
    if spec.layout == Layout.CHANNELS_FIRST:
        return flat.reshape(spec.shape)
    batch, channels, *spatial = spec.shape
    return numpy.moveaxis(flat.reshape(batch, *spatial, channels), -1, 1)


class Device(abc.ABC):
    """Memory, copies, streams and events.

    New hardware implements the `raw_` methods, in which addresses and handles are integers.
    There is one object for each piece of hardware, so devices compare by identity.
    """

    is_host = False
    alignment = 16  # bytes; operands that lie elsewhere give a problem the "unaligned" feature
    dlpack_types: tuple[int, ...] = ()  # the memory that it can work on, its own kind first

    def __init__(self, platform: str, ordinal: int, name: str) -> None:
        self.platform = platform
        self.ordinal = ordinal
        self.name = name
        self._caches: list[weakref.ref[Cache]] = []
        self._pools: list[weakref.ref[CachingAllocator]] = []
        self._cuda_streams: dict[int, Stream] = {}  # the least recently used first
        self.quarantine = Quarantine(self)
        self.allocator = CachingAllocator(self)
        self.default_stream = self.create_stream()

    def __repr__(self) -> str:
        return f"{self.platform}:{self.ordinal}"

    @property
    def dlpack_device(self) -> tuple[int, int]:
        if not self.dlpack_types:
            raise BufferError(f"{self} has no DLPack device type")
        return int(self.dlpack_types[0]), self.ordinal

    @cached_property  # unlike a property, a subclass may assign it
    def is_simulated(self) -> bool:
        """If so, its timings mean nothing."""
        return names_a_simulator(self.name)

    @property
    def is_cuda(self) -> bool:
        return DeviceType.CUDA in self.dlpack_types

    # Memory that can be given up

    def register_cache(self, cache: Cache) -> None:
        self._caches.append(weakref.ref(cache, self._caches.remove))

    def register_pool(self, pool: CachingAllocator) -> None:
        self._pools.append(weakref.ref(pool, self._pools.remove))

    def trim_pools(self, stream_serial: int | None = None) -> None:
        for reference in self._pools.copy():
            if pool := reference():
                pool.trim(stream_serial)

    def free_caches(self) -> None:
        """Frees all that is kept only for speed. An allocation that fails does this and retries."""
        for reference in self._caches.copy():
            if cache := reference():
                cache.clear()
        self.quarantine.clear()
        captures.catch_up()
        self.trim_pools()

    # Streams

    def create_stream(self) -> Stream:
        return Stream(self, self.raw_stream_create(), owned=True)

    def wrap_stream(self, handle: int, *, owner: object = None) -> Stream:
        """Borrows a framework's stream, and keeps `owner` alive with it."""
        return Stream(self, as_int("handle", handle), owned=False, owner=owner)

    def resolve_stream(self, stream: object) -> Stream:
        """Takes ours, None for the default, or on CUDA anything with `__cuda_stream__`."""
        if stream is None:
            return self.default_stream
        if not isinstance(stream, Stream):
            if not (self.is_cuda and hasattr(stream, "__cuda_stream__")):
                return as_instance("stream", stream, Stream)
            return self._wrap_cuda_stream(stream)
        stream.check_usable(self)
        return stream

    def _wrap_cuda_stream(self, lender: Any) -> Stream:
        """One wrapper serves a handle from call to call, because memory is cached by stream."""
        version, handle = lender.__cuda_stream__()
        if version != 0:
            raise InvalidArgumentError(f"stream has __cuda_stream__ version {version}, not 0")
        with _wrapping:
            known = self._cuda_streams.pop(handle, None)
            if known is None or known.closed:
                known = self.wrap_stream(handle, owner=lender)
            self._cuda_streams[handle] = known
            if len(self._cuda_streams) > _CUDA_STREAMS_KEPT:
                del self._cuda_streams[next(iter(self._cuda_streams))]
        return known

    # Graphs

    def capture(self) -> contextlib.AbstractContextManager[graph.Graph]:
        """Records this thread's calls instead of running them: `with device.capture() as graph`."""
        return graph.capture(self)

    @property
    def is_recording(self) -> bool:
        """Whether this thread is within a `capture`."""
        return captures.recorder() is not None

    # Tensors

    def allocate(self, nbytes: int, *, stream: Stream | None = None) -> DeviceMemory:
        stream = self.resolve_stream(stream)
        return DeviceMemory.allocate(self.allocator, as_int("nbytes", nbytes), stream)

    def empty(
        self,
        shape: TensorSpec | Sequence[int],
        dtype: Any = None,
        *,
        layout: Layout | str | None = None,
        stream: Stream | None = None,
        allocator: Allocator | None = None,
    ) -> Tensor:
        """An unwritten tensor of a spec, or of a shape, type (float32) and layout."""
        if not isinstance(shape, TensorSpec):
            dtype = "float32" if dtype is None else dtype
            spec = TensorSpec.packed(shape, dtype, layout or Layout.CHANNELS_FIRST)
        elif dtype is None and layout is None:
            spec = shape
        else:
            raise InvalidArgumentError("dtype and layout cannot be given beside a TensorSpec")
        if not spec.size:
            spec.check_countable()
        # The first element is put on an aligned address, or just off one, as the spec says.
        low, high = spec.extent
        lead = -(low // self.alignment) * self.alignment
        lead += 0 if spec.aligned else spec.dtype.itemsize
        stream = self.resolve_stream(stream)
        memory = DeviceMemory.allocate(allocator or self.allocator, lead + high, stream)
        return Tensor(memory, spec, memory.pointer + lead)

    def wrap(
        self, pointer: int, spec: TensorSpec, *, owner: object = None, read_only: bool = False
    ) -> Tensor:
        """Borrows memory whose first element is at `pointer`, and keeps `owner` alive with it."""
        as_instance("spec", spec, TensorSpec).check_countable()
        pointer = as_int("pointer", pointer, 1 if spec.size else 0)
        if pointer % spec.dtype.itemsize:
            raise InvalidArgumentError(f"pointer {pointer:#x} is not aligned for {spec.dtype}")
        if pointer >> 64:
            raise InvalidArgumentError(f"pointer {pointer:#x} has more than 64 bits")
        aligned = pointer % self.alignment == 0
        if aligned != spec.aligned:
            spec = TensorSpec(spec.shape, spec.dtype, spec.strides, aligned)
        if isinstance(owner, Tensor):
            owner.memory.expose()  # it can now be written under another name
        low, high = spec.extent
        memory = DeviceMemory(self, pointer + low, high - low, owner, read_only)
        return Tensor(memory, spec, pointer)

    def as_tensor(
        self, operand: object, name: str = "the operand", *, stream: Stream | None = None
    ) -> Tensor:
        """Takes a tensor that is already on this device, ours or another library's, without a copy.

        Our work on it follows what that library has enqueued so far.
        """
        if not isinstance(operand, Tensor):
            if imports.is_exporter(operand, self):
                return imports.import_tensor(operand, name, self.resolve_stream(stream))
            kind = type(operand).__name__
            raise InvalidArgumentError(
                f"{name} must be a Tensor or a DLPack exporter on {self}, not {kind}; "
                "copy host data there with support.device.to_device(array)"
            )
        if operand.device is not self:
            raise InvalidArgumentError(
                f"{name} is on {operand.device}, but the backend runs on {self}; "
                "move it with support.device.to_device(tensor)"
            )
        return operand

    def to_device(
        self,
        array: Any,
        *,
        layout: Layout | str | None = None,
        dtype: Any = None,
        stream: Stream | None = None,
    ) -> Tensor:
        """Copies an array, or a tensor of any device. It keeps its layout and type by default.

        The copy is complete on return, so the array may be changed at once.
        """
        stream = self.resolve_stream(stream)
        captures.refuse("a copy from the host", stream)
        if isinstance(array, Tensor):
            array = array.numpy()
        try:
            source = numpy.asarray(array)
        except ValueError as error:
            raise InvalidArgumentError(f"array is not an array of numbers: {error}") from None
        if source.dtype.kind in "cOSUMm" or source.dtype.names:
            raise InvalidArgumentError(f"array must hold real numbers, not {source.dtype}")
        if dtype is None:
            dtype = as_dtype("the array's dtype", source.dtype.newbyteorder("="))
        if layout is None:
            layout = TensorSpec(source.shape, uint8, source.strides).layout
        tensor = self.empty(source.shape, dtype, layout=layout, stream=stream)
        if tensor.spec.size:
            packed = tuple(step * source.itemsize for step in tensor.strides)
            if source.dtype != tensor.dtype or source.strides != packed:
                values, source = source, _host_buffer(tensor.spec)
                store(source, values)
            self.raw_upload(tensor.pointer, source.ctypes.data, source.nbytes, stream.handle)
            stream.synchronize()
            tensor.memory.writer = None
        return tensor

    def to_host(self, tensor: Tensor) -> Array:
        """See `Tensor.numpy`."""
        tensor = self.as_tensor(tensor, "tensor")
        spec, stream = tensor.spec, tensor.memory.writer or self.default_stream
        captures.refuse("a copy to the host", stream)
        result = _host_buffer(spec.like())
        if spec.size:
            low, high = spec.extent
            packed = spec.is_packed(spec.layout)
            raw = result if packed else _host_buffer(TensorSpec((high - low,), uint8))
            places = raw.ctypes.data, tensor.pointer + low, high - low
            on_stream_or_default(stream, lambda open_stream: download(open_stream, *places))
            if not packed:
                result[...] = array_at(raw.ctypes.data - low, spec, raw)
        return result

    # What the hardware supplies

    def bound(self, function: _Function) -> _Function:
        """Wraps a function so that this device is the thread's current one while it runs."""
        return function

    def holds(self, pointer: int) -> bool:
        """False for an address that is known to lie elsewhere."""
        return True

    def build_graph(self, enqueue: graph.Enqueue) -> graph.Enqueue:
        """A function that enqueues the same work as `enqueue`, at less cost if the device can."""
        return enqueue

    def stall(self, stream: Stream, seconds: float) -> None:
        """Delays a stream's later work by about this long, if the host can run ahead of it."""
        return

    def raw_stream_is_capturing(self, stream: int) -> bool:
        return False

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Blocks until every stream's work is done."""

    @abc.abstractmethod
    def raw_allocate(self, nbytes: int) -> int:
        """An address that is a multiple of 256, or `OutOfMemoryError`."""

    @abc.abstractmethod
    def raw_free(self, pointer: int) -> None:
        """Frees a block, once the work enqueued so far on any stream is done with it."""

    @abc.abstractmethod
    def raw_upload(self, pointer: int, host_address: int, nbytes: int, stream: int) -> None:
        """Enqueues a copy to the device. The host memory may be reused on return."""

    @abc.abstractmethod
    def raw_download(self, host_address: int, pointer: int, nbytes: int, stream: int) -> None:
        """Enqueues a copy to the host."""

    @abc.abstractmethod
    def raw_stream_create(self) -> int: ...

    @abc.abstractmethod
    def raw_stream_destroy(self, stream: int) -> None: ...

    @abc.abstractmethod
    def raw_stream_synchronize(self, stream: int) -> None: ...

    @abc.abstractmethod
    def raw_stream_wait(self, stream: int, event: int) -> None: ...

    @abc.abstractmethod
    def raw_event_create(self, timing: bool) -> int: ...

    @abc.abstractmethod
    def raw_event_destroy(self, event: int) -> None: ...

    @abc.abstractmethod
    def raw_event_record(self, event: int, stream: int) -> None: ...

    @abc.abstractmethod
    def raw_event_synchronize(self, event: int) -> None: ...

    @abc.abstractmethod
    def raw_event_seconds(self, start: int, end: int) -> float: ...
