"""Gives the library PyTorch's tensors, current stream and allocator."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, cast, overload

import attrs
import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

import dnnbackend as dnn

DTYPES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
    torch.int32: "int32",
    torch.int64: "int64",
    torch.bool: "bool",
}
DEVICE_TYPES = ("cpu", "cuda")  # PyTorch calls ROCm's GPUs "cuda" too
_DLPACK_TYPES = {"reference": 1, "cuda": 2, "rocm": 10}  # of each built-in backend's memory

_settings: dict[str, Any] = {}


def _current_handle(device: torch.device) -> int:
    """`torch.cuda.current_stream` would take as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device.index)


class TorchAllocator(dnn.Allocator):
    """Allocates GPU scratch from PyTorch's pool, or from the graph's pool during a capture."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: dict[int, Tensor] = {}

    def allocate(self, nbytes: int, stream: dnn.Stream) -> int:
        if stream.handle != _current_handle(self._device):
            # PyTorch would cache the block for this stream, which may be temporary (find mode).
            return stream.device.allocator.allocate(nbytes, stream)
        try:
            block = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError:
            raise dnn.OutOfMemoryError(nbytes, str(self._device)) from None
        self._blocks[block.data_ptr()] = block
        return block.data_ptr()

    def deallocate(self, pointer: int, nbytes: int, stream: dnn.Stream) -> None:
        if self._blocks.pop(pointer, None) is None:
            stream.device.allocator.deallocate(pointer, nbytes, stream)


def configure(**settings: Any) -> None:
    """Sets configuration fields for all later calls through the adapter.

    Each call replaces the previous call's settings, so `configure()` clears them. Fields that are
    not given come from the environment, the configuration file or the defaults.

    Args:
        **settings: `Config` fields, such as `allow_tf32=True`.

    Raises:
        ConfigError: A field is unknown or has a bad value, or is `device`, which follows from
            each tensor's own.
    """
    if "device" in settings:
        raise dnn.ConfigError("device cannot be set: it follows from where the tensors are")
    checked = dnn.Config.load(**settings)  # also makes the values hashable, for `_open`'s cache
    parsed = {name: getattr(checked, name) for name in settings}
    if parsed.keys() & {"backend", "rules"}:  # opening a backend checks the names in these
        _open(torch.device("cpu"), tuple(parsed.items()))
    _settings.clear()
    _settings.update(parsed)


# Never evicted: a graph that PyTorch has captured may still launch a backend's plans.
@functools.cache
def _open(device: torch.device, settings: tuple[tuple[str, Any], ...]) -> dnn.DnnSupport:
    if device.type not in DEVICE_TYPES:
        raise dnn.UnsupportedError(f"no backend runs on PyTorch's device {device}")
    config = dnn.Config.load(**dict(settings), device=device.index or 0)
    own = "reference" if device.type == "cpu" else "rocm" if torch.version.hip else "cuda"
    configured = [config.backend] if isinstance(config.backend, str) else config.backend
    return dnn.get_backend(
        list(dict.fromkeys([*configured, own])),
        config=config,
        allocator=None if device.type == "cpu" else TorchAllocator(device),
        dlpack_type=_DLPACK_TYPES[own],
    )


def backend_for(device: torch.device | str) -> dnn.DnnSupport:
    """Returns the backend that the adapter uses for tensors on a device.

    Args:
        device: A PyTorch device or its name. "cuda" without an index means the current GPU.

    Returns:
        The first configured backend that can use the device's memory. If there is none, it is the
        reference for the CPU, and cuda or rocm for a GPU. It is cached and shared, and follows
        `configure` and `torch.use_deterministic_algorithms`.

    Raises:
        UnsupportedError: The device is neither a CPU nor a CUDA or ROCm GPU.
        BackendUnavailableError: The GPU's libraries are missing.
    """
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return backend_on(device)


def backend_on(device: torch.device) -> dnn.DnnSupport:
    """`backend_for` the device of a tensor."""
    if device.index is None:
        torch.get_num_threads()  # a new thread gets `set_num_threads`'s count only once it asks
    settings = _settings
    if torch._C._get_deterministic_algorithms():
        settings = settings | {"deterministic": True}
    return _open(device, tuple(settings.items()))


@functools.cache
def _stream(device: dnn.Device, handle: int) -> dnn.Stream:
    """One wrapper for each of PyTorch's streams, which last as long as the process."""
    return device.wrap_stream(handle)


def stream_on(support: dnn.DnnSupport, device: torch.device) -> dnn.Stream:
    """Where a call runs now, for the device of a tensor."""
    if device.index is None:  # the CPU
        return support.device.default_stream
    return _stream(support.device, _current_handle(device))


@functools.lru_cache(4096)
def _spec(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int]) -> dnn.TensorSpec:
    if dtype not in DTYPES:
        raise dnn.InvalidArgumentError(f"the adapter takes no tensors of {dtype}")
    return dnn.TensorSpec(tuple(shape), DTYPES[dtype], strides)


def in_forward_mode() -> bool:
    """Whether `dual_level` or `torch.func.jvp` is active. There PyTorch would drop our tangents."""
    return forward_ad._current_level >= 0


class _Waiting:
    """A backend whose operations wait for their work, since PyTorch reads a CPU result at once."""

    def __init__(self, support: dnn.DnnSupport) -> None:
        self._support = support

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._support, name)

        def call_and_wait(*arguments: Any, **keywords: Any) -> Any:
            result = member(*arguments, **keywords)
            self._support.device.default_stream.synchronize()
            return result

        return call_and_wait if name in dnn.DnnSupport.OPERATIONS else member


class Bridge:
    """One call's backend and stream, for the device of its first operand."""

    def __init__(self, first: Tensor) -> None:
        self._device = first.device
        self.support = backend_for(first.device)
        self.stream: dnn.Stream | None = None
        self.originals: dict[dnn.Tensor, Tensor] = {}  # of what `wrap` gave
        if self.support.device.is_recording:
            raise dnn.CaptureError("our graph would miss PyTorch's own work; use torch.cuda.graph")
        if in_forward_mode():
            raise dnn.UnsupportedError("the adapter's functions have no forward-mode derivatives")
        if first.is_cuda:
            self.stream = stream_on(self.support, first.device)
        elif not self.support.device.is_host:  # an accelerator that shares the CPU's memory
            self.support = cast(dnn.DnnSupport, _Waiting(self.support))

    def wrap(self, tensor: object) -> Any:
        """A view of a tensor's memory. It needs no owner: PyTorch's reuse is stream-ordered."""
        if isinstance(tensor, dnn.BatchNorm):
            return dnn.BatchNorm(*map(self.wrap, attrs.astuple(tensor, recurse=False)))
        if not isinstance(tensor, Tensor):  # an absent operand, or a setting
            return tensor
        if tensor.device != self._device:
            raise dnn.InvalidArgumentError(f"tensors are on {self._device} and {tensor.device}")
        spec = _spec(tensor.shape, tensor.dtype, tensor.stride())
        wrapped = self.support.device.wrap(tensor.data_ptr(), spec)
        self.originals[wrapped] = tensor
        return wrapped

    def into(self, *results: Tensor | None) -> dict[str, Any]:
        """The `out=` and `stream=` arguments that write these tensors on the current stream."""
        return {"out": tuple(map(self.wrap, results)), "stream": self.stream}


class Run(NamedTuple):
    """A call of `run`, and how to repeat it."""

    call: dnn.BoundCall | None
    operands: list[Tensor]  # in the order of `call`'s addresses
    outputs: list[Tensor]


class _Watcher(threading.local):
    runs: list[Run] | None = None


watcher = _Watcher()


@contextlib.contextmanager
def watching() -> Iterator[list[Run]]:
    """Lists this thread's calls of `run`."""
    outer, runs = watcher.runs, list[Run]()
    try:
        watcher.runs = runs
        yield runs
    finally:
        watcher.runs = outer
        if outer is not None:
            outer += runs


@overload
def run(method: str, *arguments: Any, out: Tensor, **keywords: Any) -> Tensor: ...
@overload
def run(
    method: str, *arguments: Any, out: tuple[Tensor | None, ...], **keywords: Any
) -> tuple[Any, ...]: ...
def run(method: str, *arguments: Any, out: Any, **keywords: Any) -> Any:
    """Calls a method of the backend on PyTorch's tensors, unless they have only shapes.

    Returns:
        `out`, whose tensors it has written. A None there is a result that this call lacks. It comes
        back as an empty tensor, since an operator can return nothing else.
    """
    first, *others = (out,) if isinstance(out, Tensor) else out
    if not (first.is_meta or isinstance(first, FakeTensor)):
        bridge = Bridge(first)
        outputs = (first,) if all(each is None for each in others) else (first, *others)
        operands = list(map(bridge.wrap, arguments))
        options = {name: bridge.wrap(value) for name, value in keywords.items()}
        options["out"] = tuple(map(bridge.wrap, outputs))
        getattr(bridge.support, method)(*operands, **options, stream=bridge.stream)
        if watcher.runs is not None:
            call = bridge.support.bind(method, *operands, **options)
            used = [bridge.originals[each] for each in call.operands] if call else []
            watcher.runs.append(Run(call, used, [each for each in outputs if each is not None]))
    if not others:
        return out
    return first, *[first.new_empty(0) if each is None else each for each in others]


class _NoSecondDerivativeError(dnn.UnsupportedError, RuntimeError):
    """PyTorch's own error for a missing derivative is a `RuntimeError`."""


def no_second_derivative(what: str) -> Callable[..., NoReturn]:
    """A gradient function that raises, to register for a backward operator."""

    def refuse(*_: Any) -> NoReturn:
        raise _NoSecondDerivativeError(
            f"dnnbackend has no second derivative of {what}, as a gradient penalty or a Hessian "
            "needs. Use PyTorch's own for it: dnnbackend.torch.revert(module) undoes convert"
        )

    return refuse
