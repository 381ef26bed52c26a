"""Gives the library PyTorch's tensors, current stream and allocator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

import dnnbackend as dnn

DTYPES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
    torch.int32: "int32",
}
DEVICE_TYPES = ("cpu", "cuda")  # PyTorch calls ROCm's GPUs "cuda" too

_settings: dict[str, Any] = {}


class TorchAllocator(dnn.Allocator):
    """Takes a GPU's scratch from PyTorch's pool, or from that of the graph that it captures."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: dict[int, Tensor] = {}

    def allocate(self, nbytes: int, stream: dnn.Stream) -> int:
        if stream.handle != torch.cuda.current_stream(self._device).cuda_stream:
            # PyTorch would keep the block for a stream that is about to go, such as find mode's.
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
    """Replaces the adapter's own `Config` fields. A tensor's place chooses backend and device."""
    for name in settings.keys() & {"backend", "device"}:
        raise dnn.ConfigError(f"{name} cannot be set: it follows from where the tensors are")
    checked = dnn.Config.load(**settings)  # its values can be hashed
    _settings.clear()
    _settings.update({name: getattr(checked, name) for name in settings})


# Never dropped: a graph that PyTorch has captured may go on launching a backend's plans.
@functools.cache
def _open(device: torch.device, settings: tuple[tuple[str, Any], ...]) -> dnn.DnnSupport:
    if device.type not in DEVICE_TYPES:
        raise dnn.UnsupportedError(f"no backend runs on PyTorch's device {device}")
    config = dnn.Config.load(**dict(settings), device=device.index or 0)
    if device.type == "cpu":
        return dnn.get_backend("reference", config=config)
    name = "rocm" if torch.version.hip else "cuda"
    return dnn.get_backend(name, config=config, allocator=TorchAllocator(device))


def backend_for(device: torch.device | str) -> dnn.DnnSupport:
    """The backend that serves tensors on `device`."""
    device, settings = torch.device(device), _settings
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if torch.are_deterministic_algorithms_enabled():
        settings = settings | {"deterministic": True}
    return _open(device, tuple(settings.items()))


@functools.cache
def _stream(device: dnn.Device, handle: int) -> dnn.Stream:
    """One wrapper for each of PyTorch's streams, which last as long as the process."""
    return device.wrap_stream(handle)


@functools.lru_cache(4096)
def _spec(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int]) -> dnn.TensorSpec:
    if dtype not in DTYPES:
        raise dnn.InvalidArgumentError(f"tensors must hold floats, not {dtype}")
    return dnn.TensorSpec(tuple(shape), DTYPES[dtype], strides)


def in_forward_mode() -> bool:
    """Within `dual_level` or `torch.func.jvp`, where PyTorch drops an operator's tangents."""
    return forward_ad._current_level >= 0


class Bridge:
    """One call's backend and stream, for the device of its first operand."""

    def __init__(self, first: Tensor) -> None:
        self._device = first.device
        self.support = backend_for(first.device)
        self.stream: dnn.Stream | None = None
        if self.support.device.is_recording:
            raise dnn.CaptureError("our graph would miss PyTorch's own work; use torch.cuda.graph")
        if in_forward_mode():
            raise dnn.UnsupportedError("the adapter's functions have no forward-mode derivatives")
        if first.is_cuda:
            handle = torch.cuda.current_stream(first.device).cuda_stream
            self.stream = _stream(self.support.device, handle)

    def __call__(self, tensor: Tensor | None) -> Any:
        """The same memory. PyTorch reuses it in its stream's order, so it needs no owner."""
        if tensor is None:
            return None
        if tensor.device != self._device:
            raise dnn.InvalidArgumentError(f"tensors are on {self._device} and {tensor.device}")
        spec = _spec(tensor.shape, tensor.dtype, tensor.stride())
        return self.support.device.wrap(tensor.data_ptr(), spec)

    def into(self, *results: Tensor | None) -> dict[str, Any]:
        """The keywords with which an operation writes these tensors on the current stream."""
        return {"out": tuple(map(self, results)), "stream": self.stream}


class _NoSecondDerivativeError(dnn.UnsupportedError, RuntimeError):
    """PyTorch's own error for a missing derivative is a `RuntimeError`."""


def no_second_derivative(what: str) -> Callable[..., NoReturn]:
    """Stands for the gradient of a backward pass."""

    def refuse(*_: Any) -> NoReturn:
        raise _NoSecondDerivativeError(
            f"dnnbackend has no second derivative of {what}, as a gradient penalty or a Hessian "
            "needs. Use PyTorch's own for it: dnnbackend.torch.revert(module) undoes convert"
        )

    return refuse
