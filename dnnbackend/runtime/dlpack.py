"""Reads and writes DLPack capsules with ctypes.

No deleter is written in Python, because it would crash if called after the interpreter has exited.
NumPy makes the capsules that we export. An imported capsule is kept unconsumed, so that its own
destructor releases the producer's tensor.
"""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple

from dnnbackend.runtime import dtypes
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import TensorSpec

VERSION = (1, 0)
_READ_ONLY = 1


class DeviceType(IntEnum):
    CPU = 1
    CUDA = 2
    CUDA_HOST = 3
    ROCM = 10
    ROCM_HOST = 11
    CUDA_MANAGED = 13


_CODES = {
    **dict.fromkeys([dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64], 0),
    dtypes.uint8: 1,
    **dict.fromkeys([dtypes.float16, dtypes.float32, dtypes.float64], 2),
    dtypes.bfloat16: 4,
    dtypes.bool_: 6,
}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    """DLTensor. It is also the start of an unversioned capsule (before DLPack 1)."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


class _ExchangeApi(ctypes.Structure):
    """DLPackExchangeAPI, of which we call one function."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("unused", c_void_p * 5),
        ("current_work_stream", ctypes.PYFUNCTYPE(ctypes.c_int, c_int32, c_int32, c_void_p)),
    )


# Declare private prototypes, because every library shares those on `ctypes.pythonapi`.
_CAPSULE_AND_NAME = ctypes.py_object, ctypes.c_char_p
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE_AND_NAME)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_address = ctypes.PYFUNCTYPE(c_void_p, *_CAPSULE_AND_NAME)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _read_capsule(capsule: object) -> tuple[_Tensor, int]:
    """The tensor within a capsule, and its flags."""
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_address(capsule, b"dltensor")), 0
    if not _is_named(capsule, b"dltensor_versioned"):
        raise BufferError(f"__dlpack__ gave {capsule!r}, which is not a fresh DLPack capsule")
    versioned = _Versioned.from_address(_address(capsule, b"dltensor_versioned"))
    if versioned.major != VERSION[0]:
        raise BufferError(f"it uses DLPack {versioned.major}, not {VERSION[0]}")
    return versioned.tensor, versioned.flags


class Loan(NamedTuple):
    """Another library's tensor, which is valid while `owner` lives."""

    pointer: int
    spec: TensorSpec
    read_only: bool
    owner: object


def borrow(exporter: Any, stream: int | None) -> Loan:
    """Imports a tensor. The producer makes `stream` wait for its pending work."""
    try:
        capsule = exporter.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:
        capsule = exporter.__dlpack__(stream=stream)
    tensor, flags = _read_capsule(capsule)
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        known = ", ".join(map(str, dtypes.DTYPES))
        raise BufferError(f"its type, {getattr(exporter, 'dtype', 'unnamed')}, is none of {known}")
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    spec = TensorSpec(tensor.shape[: tensor.ndim], dtype, strides)
    return Loan((tensor.data or 0) + tensor.byte_offset, spec, bool(flags & _READ_ONLY), capsule)


def lend(array: Array, device: tuple[int, int], max_version: tuple[int, int] | None) -> Any:
    """Exports `array` as a capsule that keeps it alive. No element is read: it may be on a GPU."""
    capsule = array.view(f"u{array.itemsize}").__dlpack__(max_version=max_version)
    tensor, _ = _read_capsule(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code = _CODES[array.dtype]
    if not array.size:
        tensor.data = None
    return capsule


def current_stream(exporter: object, device: tuple[int, int]) -> int | None:
    """The producer's current stream, or None if it lacks DLPack 1.3's exchange API."""
    capsule = getattr(type(exporter), "__dlpack_c_exchange_api__", None)
    if not _is_named(capsule, b"dlpack_exchange_api"):
        return None
    api, stream = _ExchangeApi.from_address(_address(capsule, b"dlpack_exchange_api")), c_void_p()
    if api.major != VERSION[0] or api.current_work_stream(*device, ctypes.byref(stream)):
        return None
    return stream.value or 0
