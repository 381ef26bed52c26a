"""The part of rocblas.h that we use. A test compares all of it with the real header.

A class is named after its C type, `rocblas_<name>`, and a member ends like its C constant.
"""

from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from enum import IntEnum
from typing import Any


class Status(IntEnum):
    SUCCESS = 0
    INVALID_HANDLE = 1
    NOT_IMPLEMENTED = 2
    INVALID_POINTER = 3
    INVALID_SIZE = 4
    MEMORY_ERROR = 5
    INTERNAL_ERROR = 6
    PERF_DEGRADED = 7
    INVALID_VALUE = 11
    EXCLUDED_FROM_BUILD = 14
    ARCH_MISMATCH = 15


class Datatype(IntEnum):
    F16_R = 150
    F32_R = 151
    F64_R = 152
    BF16_R = 168


class Operation(IntEnum):
    NONE = 111
    TRANSPOSE = 112


class AtomicsMode(IntEnum):
    NOT_ALLOWED = 0


class GemmAlgo(IntEnum):
    STANDARD = 0


_handle = _data = _scalar = _stream = c_void_p
_enum = c_int
_matrices = (_data, _enum, c_int32, c_int64)  # type, leading dimension, stride of the batch

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "rocblas_get_version_string": (c_char_p, c_size_t),
    "rocblas_create_handle": (POINTER(_handle),),
    "rocblas_destroy_handle": (_handle,),
    "rocblas_set_stream": (_handle, _stream),
    "rocblas_set_atomics_mode": (_handle, _enum),
    "rocblas_gemm_strided_batched_ex": (
        *(_handle, _enum, _enum, c_int32, c_int32, c_int32),  # transposes; m, n, k
        *(_scalar, *_matrices * 2, _scalar, *_matrices * 2),  # alpha, a, b, beta, c, d
        *(c_int32, _enum, _enum, c_int32, c_uint32),  # batch, sums' type, algorithm, index, flags
    ),
}
