"""The base class of devices: the hardware interface, and tensors and streams built on it."""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, cast

import numpy

from dnnbackend.arguments import as_instance, as_int
from dnnbackend.errors import InvalidArgumentError, OutOfMemoryError
from dnnbackend.locks import cached_property, new_lock
from dnnbackend.runtime import captures, graph, imports
from dnnbackend.runtime.allocator import Allocator, CachingAllocator
from dnnbackend.runtime.dlpack import DeviceType
from dnnbackend.runtime.dtypes import Array, as_dtype, fill_value, store, uint8
from dnnbackend.runtime.exports import Quarantine
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.spec import Layout, TensorSpec
from dnnbackend.runtime.stream import Stream, download, on_stream_or_default
from dnnbackend.runtime.tensor import Tensor, array_at, upload_repeated

_Function = TypeVar("_Function", bound=Callable[..., Any])

_CUDA_STREAMS_KEPT = 64
_PATTERN_ELEMENTS = 1 << 18  # the most that `full` uploads at once
_wrapping = new_lock()


class Cache(Protocol):
    def clear(self) -> None: ...


def names_a_simulator(device_name: str) -> bool:
    return "(simulated)" in device_name


def _host_buffer(spec: TensorSpec) -> Array:
    """Allocates a NumPy array with the strides of a packed spec."""
    try:
        flat = numpy.empty(spec.size, spec.dtype)
    except (MemoryError, ValueError):
        raise OutOfMemoryError(spec.nbytes, "the host") from None
    if spec.layout == Layout.CHANNELS_FIRST:
        return flat.reshape(spec.shape)
    batch, channels, *spatial = spec.shape
    return numpy.moveaxis(flat.reshape(batch, *spatial, channels), -1, 1)


def _requested_spec(
    shape: TensorSpec | Sequence[int], dtype: Any, layout: Layout | str | None
) -> TensorSpec:
    if not isinstance(shape, TensorSpec):
        dtype = "float32" if dtype is None else dtype
        return TensorSpec.packed(shape, dtype, layout or Layout.CHANNELS_FIRST)
    if dtype is not None or layout is not None:
        raise InvalidArgumentError("dtype and layout cannot be given together with a TensorSpec")
    return shape


class Device(abc.ABC):
    """One CPU or GPU, with its memory, streams and events. A backend's is `support.device`.

    To support new hardware, subclass it and implement `synchronize` and the abstract `raw_`
    methods, in which addresses and handles are integers. Create only one object for each piece of
    hardware, because devices compare by identity.

    Attributes:
        platform: The kind of device, such as "host", "rocm" or "cuda".
        ordinal: The device's index within its platform.
        name: The hardware's model name.
        default_stream: The stream of calls that give none. It cannot be closed.
        allocator: The device's `CachingAllocator`.
        is_host: Whether the device is the CPU, so that NumPy can address its memory.
        alignment: In bytes. An operand whose address is not a multiple of it gives its problem
            the `unaligned` feature.
        dlpack_types: The DLPack device types (`DLDeviceType` codes) of the memory that the device
            can use. Its own tensors are exported as the first. If it is empty, as by default,
            the device neither imports nor exports through DLPack.
    """

    is_host = False
    alignment = 16
    dlpack_types: tuple[int, ...] = ()

    def __init__(self, platform: str, ordinal: int, name: str) -> None:
        """Creates the device's allocator and default stream.

        This calls `raw_stream_create`, so a subclass must first set up whatever that needs.

        Args:
            platform: The kind of device. The device prints as `platform:ordinal`.
            ordinal: The device's index within its platform.
            name: The hardware's model name. If it contains "(simulated)", `is_simulated` is true.
        """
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
        """DLPack's `(device type, ordinal)`. Raises `BufferError` if `dlpack_types` is empty."""
        if not self.dlpack_types:
            raise BufferError(f"{self} has no DLPack device type")
        return int(self.dlpack_types[0]), self.ordinal

    @cached_property  # unlike a property, a subclass may assign it
    def is_simulated(self) -> bool:
        """Whether the device is a simulator, whose timings are meaningless."""
        return names_a_simulator(self.name)

    @property
    def is_cuda(self) -> bool:
        return DeviceType.CUDA in self.dlpack_types

    # Caches

    def register_cache(self, cache: Cache) -> None:
        """Makes `free_caches` clear this cache. The device holds it by a weak reference."""
        self._caches.append(weakref.ref(cache, self._caches.remove))

    def register_pool(self, pool: CachingAllocator) -> None:
        """Makes `trim_pools` trim this allocator. The device holds it by a weak reference."""
        self._pools.append(weakref.ref(pool, self._pools.remove))

    def trim_pools(self, stream_serial: int | None = None) -> None:
        """Calls `trim` on every `CachingAllocator` of this device."""
        for reference in self._pools.copy():
            if pool := reference():
                pool.trim(stream_serial)

    def free_caches(self) -> None:
        """Frees the memory that is kept only for speed, such as the allocators' cached blocks.

        The library calls this itself when an allocation fails, and then retries.
        """
        for reference in self._caches.copy():
            if cache := reference():
                cache.clear()
        self.quarantine.clear()
        captures.run_deferred()
        self.trim_pools()

    # Streams

    def create_stream(self) -> Stream:
        """Creates a stream. `close()`, a `with` block or garbage collection destroys it."""
        return Stream(self, self.raw_stream_create(), owned=True)

    def wrap_stream(self, handle: int, *, owner: object = None) -> Stream:
        """Wraps a framework's stream, without taking ownership of it.

        Keep one wrapper for each stream, because memory is cached per wrapper. Close the wrapper
        before the framework destroys the stream.

        Args:
            handle: The vendor's stream handle, as an integer.
            owner: An object to keep alive for as long as the wrapper.

        Raises:
            InvalidArgumentError: `handle` is not an integer, or is negative.
        """
        return Stream(self, as_int("handle", handle), owned=False, owner=owner)

    def resolve_stream(self, stream: object) -> Stream:
        """Converts a `stream=` argument to an open `Stream` of this device.

        It may be a `Stream`, None for the default, or on CUDA any object with `__cuda_stream__`.
        """
        if stream is None:
            return self.default_stream
        if not isinstance(stream, Stream):
            if not (self.is_cuda and hasattr(stream, "__cuda_stream__")):
                return as_instance("stream", stream, Stream)
            return self._wrap_cuda_stream(stream)
        stream.check_usable(self)
        return stream

    def _wrap_cuda_stream(self, lender: Any) -> Stream:
        """Reuses one wrapper for each handle, because the allocator caches memory per wrapper."""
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
        """Records this thread's calls into a graph instead of running them.

        Every call must have been planned before the capture, for example by running it once:

            net(x)
            with device.capture() as graph:
                y = net(x)
            graph.replay()

        Returns:
            A context manager that gives the `Graph`. It can be replayed once the block has ended.

        Raises:
            CaptureError: This thread is already capturing, or the block does something that a
                graph cannot replay, such as planning, a copy to or from the host, or a wait.
        """
        return graph.capture(self)

    @property
    def is_recording(self) -> bool:
        """Whether this thread is inside a `with device.capture()` block."""
        return captures.recorder() is not None

    # Tensors

    def allocate(self, nbytes: int, *, stream: Stream | None = None) -> DeviceMemory:
        """Allocates `nbytes` from the device's allocator, for use on `stream`."""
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
        """Allocates an uninitialised tensor.

        Args:
            shape: The sizes of the axes, or a whole `TensorSpec`.
            dtype: The element type; float32 by default. Not allowed with a `TensorSpec`.
            layout: "channels_first" (default) or "channels_last". Not allowed with a `TensorSpec`.
            stream: The stream to allocate on; `default_stream` by default.
            allocator: The source of the memory; the device's `allocator` by default.

        Raises:
            InvalidArgumentError: An argument is invalid.
            OutOfMemoryError: There is no room, even after freeing the caches.
        """
        spec = _requested_spec(shape, dtype, layout)
        if captures.tracers and (tracer := captures.tracer()):
            return cast(Tensor, tracer.new_tensor(self, spec, None))
        return self._allocated(spec, stream, allocator)

    def _allocated(
        self, spec: TensorSpec, stream: Stream | None, allocator: Allocator | None = None
    ) -> Tensor:
        if not spec.size:
            spec.check_countable()
        # Pad the start, so that the first element is aligned or misaligned as the spec says.
        low, high = spec.extent
        lead = -(low // self.alignment) * self.alignment
        lead += 0 if spec.aligned else spec.dtype.itemsize
        stream = self.resolve_stream(stream)
        memory = DeviceMemory.allocate(allocator or self.allocator, lead + high, stream)
        return Tensor(memory, spec, memory.pointer + lead)

    def zeros(
        self,
        shape: TensorSpec | Sequence[int],
        dtype: Any = None,
        *,
        layout: Layout | str | None = None,
        stream: Stream | None = None,
        allocator: Allocator | None = None,
    ) -> Tensor:
        """Allocates a tensor of zeros. It is `full` with the value 0."""
        return self.full(shape, 0, dtype, layout=layout, stream=stream, allocator=allocator)

    def full(
        self,
        shape: TensorSpec | Sequence[int],
        value: float,
        dtype: Any = None,
        *,
        layout: Layout | str | None = None,
        stream: Stream | None = None,
        allocator: Allocator | None = None,
    ) -> Tensor:
        """Allocates a tensor, and enqueues the work that sets every element to `value`.

        The other arguments are those of `empty`. For an integer type, `value` rounds half to even
        and saturates.

        Raises:
            InvalidArgumentError: An argument is invalid.
            OutOfMemoryError: There is no room, even after freeing the caches.
            CaptureError: A graph is being captured.
        """
        spec, stream = _requested_spec(shape, dtype, layout), self.resolve_stream(stream)
        value = fill_value(value, spec.dtype)
        if captures.tracers and (tracer := captures.tracer()):
            return cast(Tensor, tracer.new_tensor(self, spec, value))
        captures.refuse("device.zeros or device.full", stream)
        tensor, element = self._allocated(spec, stream, allocator), numpy.empty((), spec.dtype)
        store(element, numpy.asarray(value))
        if tensor.size:
            self._repeat_element(element, tensor, stream)
        return tensor

    def _repeat_element(self, element: Array, tensor: Tensor, stream: Stream) -> None:
        """Fills the tensor's memory, gaps included. Any device can do that by uploads."""
        upload_repeated(tensor, element.repeat(min(tensor.spec.span, _PATTERN_ELEMENTS)), stream)

    def _copy_memory(self, source: Tensor, target: Tensor, stream: Stream) -> None:
        """Copies a tensor's memory, gaps included, to one with the same strides."""
        low, high = source.spec.extent
        if high > low:
            source.memory.before_read(stream)
            target.memory.before_write(stream)
            self._copy_bytes(target.pointer + low, source.pointer + low, high - low, stream)

    def _copy_bytes(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        """Any device can do this by way of the host."""
        staging = _host_buffer(TensorSpec((nbytes,), uint8))
        download(stream, staging.ctypes.data, source, nbytes)
        self.raw_upload(target, staging.ctypes.data, nbytes, stream.handle)

    def wrap(
        self, pointer: int, spec: TensorSpec, *, owner: object = None, read_only: bool = False
    ) -> Tensor:
        """Makes a tensor over existing device memory, without copying or owning it.

        Our work is not ordered against the owner's, so use the tensor on the owner's stream.

        Args:
            pointer: The address of the first element.
            spec: The shape, type and strides. Its `aligned` is recomputed from `pointer`.
            owner: An object to keep alive for as long as the tensor and its views.
            read_only: Whether to refuse the tensor as an output.

        Raises:
            InvalidArgumentError: `pointer` is null for a tensor with elements, is not a multiple
                of the element size or has over 64 bits, or `spec` spans 2**60 elements or more.
        """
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
            owner.memory.expose()  # writes through the new tensor bypass its tracking
        low, high = spec.extent
        memory = DeviceMemory(self, pointer + low, high - low, owner, read_only)
        return Tensor(memory, spec, pointer)

    def as_tensor(
        self, operand: object, name: str = "the operand", *, stream: Stream | None = None
    ) -> Tensor:
        """Converts an array that is already on this device to a `Tensor`, without a copy.

        Our work on it waits for what its library has enqueued so far, but not for later work.

        Args:
            operand: A `Tensor`, which is returned as it is, or a DLPack exporter. CUDA also takes
                an object with `__cuda_array_interface__`, and the host takes a NumPy array.
            name: What error messages call the operand.
            stream: The stream that waits for the library's work; `default_stream` by default.

        Raises:
            InvalidArgumentError: The operand is on another device, or cannot be shared.
            CaptureError: The operand's framework is capturing a graph, and `stream` is not in it.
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
        """Copies an array, or a tensor on any device, to a new packed tensor on this device.

        The copy is complete on return, so the array may be changed at once.

        Args:
            array: A `Tensor`, or anything that `numpy.asarray` accepts.
            layout: "channels_first" or "channels_last"; by default the one nearest to the array's.
            dtype: The type to convert to; by default the array's. Conversion to an integer type
                rounds half to even and saturates.
            stream: The stream to copy on; `default_stream` by default.

        Raises:
            InvalidArgumentError: The array does not hold real numbers, or the type is unsupported.
            OutOfMemoryError: There is no room for the copy.
            CaptureError: A graph is being captured.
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
        tensor = self._allocated(_requested_spec(source.shape, dtype, layout), stream)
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

    # The hardware interface

    def bound(self, function: _Function) -> _Function:
        """Wraps a function so that this device is the thread's current one while it runs."""
        return function

    def holds(self, pointer: int) -> bool:
        """Whether `pointer` may be this device's memory. False only if it is known not to be."""
        return True

    def build_graph(self, enqueue: graph.Enqueue) -> graph.Enqueue:
        """Returns a function that enqueues the same work as `enqueue`.

        A device with graphs captures the work here, so that one launch replays it.
        """
        return enqueue

    def stall(self, stream: Stream, seconds: float) -> None:
        """Delays the stream's later work by about `seconds`. By default it does nothing.

        Find mode uses it to queue short launches before it times them.
        """
        return

    def raw_stream_is_capturing(self, stream: int) -> bool:
        """Whether the stream's work is being captured into a graph."""
        return False

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Blocks until the work of every stream is done.

        Raises:
            CaptureError: A graph is being captured.
        """

    @abc.abstractmethod
    def raw_allocate(self, nbytes: int) -> int:
        """Returns a new block's address, a multiple of 256, or raises `OutOfMemoryError`."""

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
    def raw_stream_create(self) -> int:
        """Creates a stream, and returns its handle."""

    @abc.abstractmethod
    def raw_stream_destroy(self, stream: int) -> None:
        """Destroys a stream whose work is done."""

    @abc.abstractmethod
    def raw_stream_synchronize(self, stream: int) -> None:
        """Blocks until the stream's work is done."""

    @abc.abstractmethod
    def raw_stream_wait(self, stream: int, event: int) -> None:
        """Makes the stream's later work wait for a recorded event, without blocking the host."""

    @abc.abstractmethod
    def raw_event_create(self, timing: bool) -> int:
        """Creates an event, and returns its handle. With `timing`, it must record the time."""

    @abc.abstractmethod
    def raw_event_destroy(self, event: int) -> None:
        """Destroys an event. A stream may still be waiting for it."""

    @abc.abstractmethod
    def raw_event_record(self, event: int, stream: int) -> None:
        """Enqueues the event, which completes when the stream's work so far is done."""

    @abc.abstractmethod
    def raw_event_synchronize(self, event: int) -> None:
        """Blocks until the event has completed."""

    @abc.abstractmethod
    def raw_event_seconds(self, start: int, end: int) -> float:
        """Returns the seconds between two completed timing events."""
