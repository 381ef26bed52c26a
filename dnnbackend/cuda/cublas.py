"""The functions that we call in cuBLASLt, which is installed as a dependency of cuDNN."""

import ctypes
import functools
import importlib
from ctypes import POINTER, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from dnnbackend.binding import Library, Owned
from dnnbackend.errors import LibraryError, UnsupportedError
from dnnbackend.runtime.dtypes import bfloat16, float16, float32, float64


class Compute(IntEnum):
    """CUBLAS_*"""

    COMPUTE_32F = 68
    COMPUTE_64F = 70
    COMPUTE_32F_FAST_TF32 = 77


class MatrixLayout(IntEnum):
    """CUBLASLT_MATRIX_LAYOUT_*"""

    BATCH_COUNT = 5
    STRIDED_BATCH_OFFSET = 6
    BATCH_MODE = 8


class BatchMode(IntEnum):
    """CUBLASLT_BATCH_MODE_*"""

    POINTER_ARRAY = 1


class MatmulDesc(IntEnum):
    """CUBLASLT_MATMUL_DESC_*"""

    TRANSA = 3
    TRANSB = 4
    EPILOGUE = 7
    BIAS_POINTER = 8


class MatmulPreference(IntEnum):
    """CUBLASLT_MATMUL_PREF_*"""

    MAX_WORKSPACE_BYTES = 1
    REDUCTION_SCHEME_MASK = 3
    MIN_ALIGNMENT_A_BYTES = 5
    MIN_ALIGNMENT_B_BYTES = 6
    MIN_ALIGNMENT_C_BYTES = 7
    MIN_ALIGNMENT_D_BYTES = 8


class Epilogue(IntEnum):
    """CUBLASLT_EPILOGUE_*"""

    DEFAULT = 1
    RELU = 2
    BIAS = 4


class ReductionScheme(IntEnum):
    """CUBLASLT_REDUCTION_SCHEME_*"""

    COMPUTE_TYPE = 2
    MASK = 7


DATA_TYPES = {float32: 0, float64: 1, float16: 2, bfloat16: 14}  # cudaDataType


class Proposal(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t. `algo` is first, so a pointer to it is one to `algo` too."""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


_OUT, _SETTING = POINTER(c_void_p), [c_void_p, c_int, c_void_p, c_size_t]

SIGNATURES: dict[str, list[Any]] = {
    "cublasLtCreate": [_OUT],
    "cublasLtDestroy": [c_void_p],
    "cublasLtMatrixLayoutCreate": [_OUT, c_int, c_uint64, c_uint64, c_int64],
    "cublasLtMatrixLayoutSetAttribute": _SETTING,
    "cublasLtMatrixLayoutDestroy": [c_void_p],
    "cublasLtMatmulDescCreate": [_OUT, c_int, c_int],
    "cublasLtMatmulDescSetAttribute": _SETTING,
    "cublasLtMatmulDescDestroy": [c_void_p],
    "cublasLtMatmulPreferenceCreate": [_OUT],
    "cublasLtMatmulPreferenceSetAttribute": _SETTING,
    "cublasLtMatmulPreferenceDestroy": [c_void_p],
    "cublasLtMatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, c_void_p, POINTER(c_int)],
    "cublasLtMatmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}


class CublasLt(Library):
    def __init__(self, dll: ctypes.CDLL) -> None:
        super().__init__(dll, SIGNATURES, self._failure)

    def _failure(self, function: str, status: int) -> LibraryError:
        name_of = self.dll["cublasLtGetStatusName"]
        name_of.restype = ctypes.c_char_p
        return LibraryError(function, status, name_of(status).decode())

    def create(self, kind: str, *arguments: int, **attributes: Any) -> Owned:
        """Creates an object of a kind such as "MatmulDesc". `attributes` are ctypes values."""
        create, destroy = (getattr(self, f"cublasLt{kind}{v}") for v in ("Create", "Destroy"))
        result = Owned(f"cublasLt{kind}", lambda new: create(new, *arguments), destroy)
        for name, value in attributes.items():
            setting = _ATTRIBUTES[kind][name], ctypes.byref(value), ctypes.sizeof(value)
            getattr(self, f"cublasLt{kind}SetAttribute")(result, *setting)
        return result


_ATTRIBUTES: dict[str, Any] = {
    each.__name__: each for each in (MatrixLayout, MatmulDesc, MatmulPreference)
}


@functools.cache
def load_cublas() -> CublasLt:
    """Loads the copy already in the process, or else the first that cuda-pathfinder finds."""
    try:
        found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublasLt")
        return CublasLt(ctypes.CDLL(found.abs_path))
    except (ImportError, OSError, RuntimeError) as error:
        raise UnsupportedError(f"cannot load cuBLASLt: {error}") from error
