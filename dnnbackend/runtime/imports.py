"""Imports other libraries' tensors without a copy, and orders our work on them with theirs."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from dnnbackend.errors import CaptureError, InvalidArgumentError
from dnnbackend.runtime import captures, dlpack
from dnnbackend.runtime.dlpack import DeviceType, Loan
from dnnbackend.runtime.dtypes import as_dtype
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream, finish, order_after
from dnnbackend.runtime.tensor import Tensor

if TYPE_CHECKING:
    from dnnbackend.runtime.device import Device

_EXPORT_ERRORS = BufferError, KeyError, RuntimeError, TypeError, ValueError


def _producer_stream(exporter: Any, device: Device) -> Stream | None:
    """The producer's stream, or None if it does not say. Not cached: streams may be destroyed."""
    handle = dlpack.current_stream(exporter, device.dlpack_device)
    if handle is None and device.is_cuda:
        try:
            handle = exporter.__cuda_array_interface__.get("stream")
        except (AttributeError, *_EXPORT_ERRORS):  # for example, the interface lacks bfloat16
            return None
    return None if handle is None else device.wrap_stream(handle)


def _from_array_interface(exporter: Any, device: Device) -> Loan:
    interface = exporter.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    dtype, strides = as_dtype("its type", interface["typestr"]), interface.get("strides")
    if strides is not None:
        if any(step % dtype.itemsize for step in strides):
            raise BufferError("its elements are misaligned")
        strides = [step // dtype.itemsize for step in strides]
    (pointer, read_only), spec = interface["data"], TensorSpec(interface["shape"], dtype, strides)
    if spec.size and not device.holds(pointer):
        raise BufferError("its memory is not on this device")
    return Loan(pointer or 0, spec, read_only, exporter)


def _borrow(exporter: Any, stream: Stream) -> Loan:
    """Imports a tensor, and makes `stream` wait for all that the producer has enqueued."""
    device = stream.device
    has_dlpack = hasattr(exporter, "__dlpack__")
    if has_dlpack:
        kind, ordinal = exporter.__dlpack_device__()
        if kind not in device.dlpack_types or not (device.is_host or ordinal == device.ordinal):
            place = DeviceType(kind).name if kind in list(DeviceType) else f"device type {kind}"
            advice = "copy host data with support.device.to_device(array)"
            if kind in device.dlpack_types:
                advice = f"move it, or open a backend with device={ordinal}"
            raise BufferError(f"it is on {place} {ordinal}; {advice}")
        if device.is_host:
            return dlpack.borrow(exporter, None)
    # A producer exports on its current device's stream. PyTorch refuses if that is another one.
    return device.bound(_borrow_from_gpu)(exporter, stream, has_dlpack)


def _borrow_from_gpu(exporter: Any, stream: Stream, has_dlpack: bool) -> Loan:
    device = stream.device
    theirs = _producer_stream(exporter, device)
    if theirs is not None and theirs.is_capturing and not stream.is_capturing:
        raise CaptureError("an operand's framework is capturing a graph; pass its stream=")
    if has_dlpack:
        return dlpack.borrow(exporter, stream.exchange_handle)
    loan = _from_array_interface(exporter, device)
    if theirs is not None:
        stream.wait(theirs)
    return loan


class ForeignMemory(DeviceMemory):
    """A producer's GPU memory. It is released only once our work on it is done or ordered."""

    __slots__ = ("exporter", "for_one_call")
    exporter: object
    for_one_call: bool

    def borrow_again(self, stream: Stream) -> None:
        """Makes `stream` wait for the producer's latest work, as before each replay of a graph."""
        _borrow(self.exporter, stream)

    def hand_back(self) -> None:
        """Makes the producer's stream wait for our work, or blocks if that stream is unknown."""
        theirs = self.device.bound(_producer_stream)(self.exporter, self.device)
        for user in self.users:
            if theirs is not None:
                order_after(theirs, user)
            elif not captures.recorder():
                user.synchronize()
        self.users = ()

    def before_write(self, stream: Stream) -> None:
        self.before_read(stream)  # after `hand_back`, the last writer is not among the users
        super().before_write(stream)

    def __del__(self, _is_finalizing: object = sys.is_finalizing) -> None:
        if self.users and not _is_finalizing():  # type: ignore[operator]
            captures.defer_until_capture_ends(finish, self.users, self.owner)


def is_exporter(operand: object, device: Device) -> bool:
    if hasattr(operand, "__dlpack__"):
        return bool(device.dlpack_types)
    return device.is_cuda and hasattr(operand, "__cuda_array_interface__")


def import_tensor(exporter: object, name: str, stream: Stream) -> Tensor:
    device = stream.device
    try:
        pointer, spec, read_only, owner = _borrow(exporter, stream)
        tensor = device.wrap(pointer, spec, owner=owner, read_only=read_only)
    except _EXPORT_ERRORS as error:
        raise InvalidArgumentError(f"{name} cannot be used on {device}: {error}") from error
    if device.is_host:
        return tensor
    memory = ForeignMemory(device, tensor.memory.pointer, tensor.memory.nbytes, owner, read_only)
    memory.exporter, memory.for_one_call = exporter, False
    memory.writer, memory.users = stream, (stream,)
    return Tensor(memory, tensor.spec, pointer)


def take_for_call(
    device: Device, operand: object, name: str, stream: Stream | None, loans: list[ForeignMemory]
) -> Tensor:
    """Like `as_tensor`, but adds imported memory to `loans`, to hand back after the launch."""
    tensor = device.as_tensor(operand, name, stream=stream)
    if tensor is not operand and isinstance(tensor.memory, ForeignMemory):
        tensor.memory.for_one_call = True
        loans.append(tensor.memory)
    return tensor


def loans_among(memories: Iterable[DeviceMemory]) -> list[ForeignMemory]:
    """Those that came through `take_for_call`. Whatever repeats that call borrows them again."""
    return [each for each in memories if isinstance(each, ForeignMemory) and each.for_one_call]


def hand_back(loans: Iterable[ForeignMemory]) -> None:
    for memory in loans:
        memory.hand_back()
