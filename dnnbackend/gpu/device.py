"""A GPU behind HIP or the CUDA runtime, whose functions differ only in their prefix."""

import abc
import contextlib
import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar, cast

from dnnbackend.binding import Library, as_pointer
from dnnbackend.errors import BackendUnavailableError, LibraryError, OutOfMemoryError
from dnnbackend.gpu import kernel_cache
from dnnbackend.gpu.compiler import Compiler
from dnnbackend.interrupts import always, ensuring
from dnnbackend.locks import Lock, cached_property, new_lock
from dnnbackend.runtime import captures
from dnnbackend.runtime.capture_gate import CaptureGate
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.graph import Enqueue
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These values are the same in both runtimes.
_OUT_OF_MEMORY = 2
_STREAM_NON_BLOCKING = 1
_EVENT_DISABLE_TIMING = 2
_CAPTURE_RELAXED = 2

_SEED_BYTES = 1 << 16  # what `full` uploads, and then doubles on the device

# A busy-wait kernel. Each step depends on the previous one, so it takes four cycles or more.
_STALL_STEPS_PER_SECOND = 5e8
_STALL = """
struct Arguments { int steps; };
extern "C" __global__ void stall(Arguments a) {
  __shared__ volatile unsigned kept;
  unsigned value = 0;
  for (int step = 0; step < a.steps; ++step) value = value * value + 1;
  kept = value;
}
"""


class KernelLaunch(Protocol):
    """Enqueues a kernel. `argument` is its one struct, and `shared` its dynamic shared memory."""

    def __call__(
        self, blocks: int, threads: int, argument: bytes, stream: int, shared: int = 0
    ) -> None: ...


class _Module(NamedTuple):
    code: bytes  # kept, because HIP may read it as late as a launch
    handle: Any


_opened: dict[tuple[type, int], Any] = {}
_opening = new_lock()


def _call_runtime(runtime: Any, prefix: str, name: str, *arguments: Any) -> Any:
    status, *results = getattr(runtime, prefix + name)(*arguments)
    if int(status):
        # Clear the error, or it would be reported to the next library that checks for one.
        getattr(runtime, f"{prefix}GetLastError")()
        raise LibraryError(prefix + name, int(status), getattr(status, "name", ""))
    return results[0] if len(results) == 1 else results


class GpuDevice(Device):
    """A HIP or CUDA device. `runtime` is the Python binding; calls return `(status, *results)`."""

    PLATFORM: ClassVar[str]
    PREFIX: ClassVar[str]
    LAUNCH: ClassVar[str]  # the function of `driver` that launches a kernel
    ARGUMENT_BYTES: ClassVar[int] = 3840  # the most that a kernel takes: 4 KiB, less HIP's own
    # For a runtime in which waiting for one device invalidates the captures on all of them.
    SHARED_GATE: ClassVar[CaptureGate | None] = None

    multiprocessors: int  # or compute units
    largest_cluster = 1  # of blocks that can reach each other's shared memory

    def __init__(self, runtime: Any, ordinal: int) -> None:
        self.runtime = runtime
        self.ordinal = ordinal
        self._call = functools.partial(_call_runtime, runtime, self.PREFIX)
        self._count = self._count_in(runtime)
        if ordinal >= self._count:
            raise BackendUnavailableError(
                f"there is no {self.PLATFORM} device {ordinal}: {self.PREFIX}GetDeviceCount "
                f"found {self._count}. {self.driver_advice()}"
            )
        self.call = self.bound(self._call)
        self._copy_kinds = getattr(runtime, f"{self.PREFIX}MemcpyKind")
        self._modules: dict[str, _Module] = {}  # by source
        self._kernels: dict[tuple[object, ...], KernelLaunch] = {}
        self._compiling: dict[str, Lock] = {}  # by source, so that others compile meanwhile
        self._capture_modes = getattr(runtime, f"{self.PREFIX}StreamCaptureMode")
        self._gate = self.SHARED_GATE or CaptureGate()
        super().__init__(self.PLATFORM, ordinal, self.model_name())

    @classmethod
    def open(cls, ordinal: int) -> Self:
        """Returns the process's one object for this GPU, and creates it on first use."""
        with _opening:
            if (cls, ordinal) not in _opened:
                _opened[cls, ordinal] = cls(cls.load_runtime(), ordinal)
            return cast(Self, _opened[cls, ordinal])

    @classmethod
    def count(cls) -> int:
        """The number of visible GPUs. It creates no context on any of them.

        Raises:
            BackendUnavailableError: The runtime or the driver is missing, or finds no GPU.
        """
        return cls._count_in(cls.load_runtime())

    @classmethod
    def _count_in(cls, runtime: Any) -> int:
        try:
            return int(_call_runtime(runtime, cls.PREFIX, "GetDeviceCount"))
        except (LibraryError, RuntimeError) as error:
            raise BackendUnavailableError(
                f"found no {cls.PLATFORM} GPU: {error}. {cls.driver_advice()}"
            ) from error

    def bound(self, function: _Function) -> _Function:
        if self._count == 1:
            return function

        @functools.wraps(function)
        def on_this_device(*arguments: Any, **keywords: Any) -> Any:
            previous = self._call("GetDevice")
            if previous == self.ordinal:
                return function(*arguments, **keywords)

            def switch_and_call() -> Any:
                self._call("SetDevice", self.ordinal)
                return function(*arguments, **keywords)

            return always(switch_and_call, lambda: self._call("SetDevice", previous))

        return cast(_Function, on_this_device)

    @contextlib.contextmanager
    def made_current(self) -> Iterator[None]:
        """`bound` for a `with` block."""
        previous = self._call("GetDevice") if self._count > 1 else self.ordinal
        if previous == self.ordinal:
            yield
            return
        with ensuring(lambda: self._call("SetDevice", previous)):
            self._call("SetDevice", self.ordinal)
            yield

    def _call_relaxed(self, name: str, *arguments: Any) -> Any:
        with self.beside_captures():
            return self.call(name, *arguments)

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Sets relaxed capture mode, for harmless calls that a framework's capture would forbid."""
        mode = self.exchange_capture_mode(_CAPTURE_RELAXED)
        try:
            yield
        finally:
            self.exchange_capture_mode(mode)

    def kernel(self, source: str, name: str) -> KernelLaunch:
        """Returns a launcher for the kernel `name` in `source`.

        A source is compiled at most once per process. While a backend is planning, its kernel
        cache is read and filled too.
        """
        key = source, name, kernel_cache.active()  # so that every backend's cache gets the code
        if key not in self._kernels:
            self._kernels[key] = self._launcher(source, name)
        return self._kernels[key]

    def compile(self, source: str, name: str) -> int:
        """Compiles and loads a kernel, and returns its handle. It is never unloaded."""
        with self._compiling.setdefault(source, new_lock()):
            code = self._code(source)
            if source not in self._modules:
                self._modules[source] = _Module(code, self._load_module(code))
            return self._function(self._modules[source].handle, name)

    def _code(self, source: str) -> bytes:
        def compile_code() -> bytes:
            loaded = self._modules.get(source)
            return loaded.code if loaded else self._compiler.compile(source)

        if cache := kernel_cache.active():
            key = self.is_simulated, self._compiler.identity(), source
            return cache.get_or_compile(key, compile_code)
        return compile_code()

    def _launcher(self, source: str, name: str) -> KernelLaunch:
        function = as_pointer(self.bound(self.compile)(source, name))
        launch_kernel = self.driver.bare(self.LAUNCH)

        def launch(
            blocks: int, threads: int, argument: bytes, stream: int, shared: int = 0
        ) -> None:
            self.ensure_context()
            pointers = ctypes.byref(ctypes.c_char_p(argument))  # an array of one pointer
            if status := launch_kernel(
                function, blocks, 1, 1, threads, 1, 1, shared, as_pointer(stream), pointers, None
            ):
                raise self.driver.error(self.LAUNCH, status)

        return launch

    # What each vendor supplies

    @classmethod
    @abc.abstractmethod
    def load_runtime(cls) -> Any:
        """Imports the vendor's binding, or raises `BackendUnavailableError`."""

    @classmethod
    @abc.abstractmethod
    def driver_advice(cls) -> str:
        """Advice for the error message when no device is found."""

    @abc.abstractmethod
    def model_name(self) -> str: ...

    @property
    @abc.abstractmethod
    def driver(self) -> Library:
        """The C library that launches kernels. The Python binding is too slow for that."""

    @property
    @abc.abstractmethod
    def _compiler(self) -> Compiler: ...

    @abc.abstractmethod
    def _load_module(self, code: bytes) -> Any: ...

    @abc.abstractmethod
    def _function(self, module: Any, name: str) -> int:
        """The handle of a kernel in a loaded module."""

    def ensure_context(self) -> None:
        """Gives this thread a current context, for calls that bypass the runtime API."""

    @abc.abstractmethod
    def exchange_capture_mode(self, mode: int) -> int:
        """Sets this thread's stream capture mode, and returns the previous one."""

    # Device

    def synchronize(self) -> None:
        captures.refuse("a wait on the host")
        self._gate.waiting(lambda: self.call("DeviceSynchronize"))

    @cached_property
    def _capture_stream(self) -> Stream:
        """One stream for all captures, as MIOpen keeps helper streams for each stream it sees."""
        stream = self.create_stream()
        stream.shared = True
        return stream

    def _capture(self, enqueue: Enqueue) -> Any:
        private = self._capture_stream
        self.call("StreamBeginCapture", private.handle, self._capture_modes(_CAPTURE_RELAXED))
        enqueue(private)
        return self.call("StreamEndCapture", private.handle)

    def _drop_unfinished_capture(self) -> None:
        with contextlib.suppress(LibraryError):  # the original error is more informative
            if self._capture_stream.is_capturing:
                self.call(
                    "GraphDestroy", self.call("StreamEndCapture", self._capture_stream.handle)
                )

    def build_graph(self, enqueue: Enqueue) -> Enqueue:
        graph = self._gate.capturing(
            lambda: always(lambda: self._capture(enqueue), self._drop_unfinished_capture)
        )
        try:
            executable = self.call("GraphInstantiateWithFlags", graph, 0)
        finally:
            self.call("GraphDestroy", graph)

        def launch(stream: Stream) -> None:
            self.call("GraphLaunch", executable, stream.handle)

        weakref.finalize(launch, self.call, "GraphExecDestroy", executable).atexit = False
        return launch

    def stall(self, stream: Stream, seconds: float) -> None:
        steps = struct.pack("i", round(seconds * _STALL_STEPS_PER_SECOND))
        self.bound(self.kernel(_STALL, "stall"))(1, 1, steps, stream.handle)

    def _repeat_element(self, element: Array, tensor: Tensor, stream: Stream) -> None:
        (low, high), data = tensor.spec.extent, element.tobytes()
        start, nbytes = tensor.pointer + low, high - low
        if len(set(data)) == 1:
            self.call("MemsetAsync", start, data[0], nbytes, stream.handle)
            return
        done = min(nbytes, _SEED_BYTES)
        seed = element.repeat(done // len(data))
        self.raw_upload(start, seed.ctypes.data, done, stream.handle)
        while done < nbytes:
            count = min(done, nbytes - done)
            self._copy_bytes(start + done, start, count, stream)
            done += count

    def _copy_bytes(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        kind = getattr(self._copy_kinds, f"{self.PREFIX}MemcpyDeviceToDevice")
        self.call("MemcpyAsync", target, source, nbytes, kind, stream.handle)

    def raw_stream_is_capturing(self, stream: int) -> bool:
        return bool(stream and int(self.call("StreamIsCapturing", stream)))

    def raw_allocate(self, nbytes: int) -> int:
        if nbytes >= 2**62:
            raise OutOfMemoryError(nbytes, str(self))
        try:
            return int(self._call_relaxed("Malloc", nbytes))
        except LibraryError as error:
            if error.status == _OUT_OF_MEMORY:
                raise OutOfMemoryError(nbytes, str(self)) from None
            raise

    def raw_free(self, pointer: int) -> None:
        self._call_relaxed("Free", pointer)

    def raw_upload(self, pointer: int, host_address: int, nbytes: int, stream: int) -> None:
        if self.raw_stream_is_capturing(stream):  # a replay would read host memory that is gone
            raise captures.refusal("a copy from the host, which this algorithm makes")
        kind = getattr(self._copy_kinds, f"{self.PREFIX}MemcpyHostToDevice")
        self.call("MemcpyAsync", pointer, host_address, nbytes, kind, stream)

    def raw_download(self, host_address: int, pointer: int, nbytes: int, stream: int) -> None:
        if self.raw_stream_is_capturing(stream):
            raise captures.refusal("a copy to the host")
        kind = getattr(self._copy_kinds, f"{self.PREFIX}MemcpyDeviceToHost")
        self.call("MemcpyAsync", host_address, pointer, nbytes, kind, stream)

    def raw_stream_create(self) -> int:
        return int(self.call("StreamCreateWithFlags", _STREAM_NON_BLOCKING))

    def raw_stream_destroy(self, stream: int) -> None:
        self.call("StreamDestroy", stream)

    def raw_stream_synchronize(self, stream: int) -> None:
        self._call_relaxed("StreamSynchronize", stream)

    def raw_stream_wait(self, stream: int, event: int) -> None:
        self.call("StreamWaitEvent", stream, event, 0)

    def raw_event_create(self, timing: bool) -> int:
        return int(self.call("EventCreateWithFlags", 0 if timing else _EVENT_DISABLE_TIMING))

    def raw_event_destroy(self, event: int) -> None:
        self.call("EventDestroy", event)

    def raw_event_record(self, event: int, stream: int) -> None:
        self.call("EventRecord", event, stream)

    def raw_event_synchronize(self, event: int) -> None:
        self.call("EventSynchronize", event)

    def raw_event_seconds(self, start: int, end: int) -> float:
        return float(self.call("EventElapsedTime", start, end)) / 1000
