"""The functions that we call in cuDNN, and the errors that they give."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from dnnbackend.cuda.enums import Status
from dnnbackend.errors import LibraryError
from dnnbackend.gpu.library import Library

_OUT, _INTS = POINTER(c_void_p), POINTER(c_int)

# The argument types of the functions that return a status.
SIGNATURES: dict[str, list[Any]] = {
    "cudnnCreate": [_OUT],
    "cudnnDestroy": [c_void_p],
    "cudnnSetStream": [c_void_p, c_void_p],
    # The graph API
    "cudnnBackendCreateDescriptor": [c_int, _OUT],
    "cudnnBackendDestroyDescriptor": [c_void_p],
    "cudnnBackendSetAttribute": [c_void_p, c_int, c_int, c_int64, c_void_p],
    "cudnnBackendGetAttribute": [c_void_p, c_int, c_int, c_int64, POINTER(c_int64), c_void_p],
    "cudnnBackendFinalize": [c_void_p],
    "cudnnBackendExecute": [c_void_p, c_void_p, c_void_p],
    # The legacy API
    "cudnnCreateTensorDescriptor": [_OUT],
    "cudnnDestroyTensorDescriptor": [c_void_p],
    "cudnnSetTensorNdDescriptor": [c_void_p, c_int, c_int, _INTS, _INTS],
    "cudnnCreatePoolingDescriptor": [_OUT],
    "cudnnDestroyPoolingDescriptor": [c_void_p],
    "cudnnSetPoolingNdDescriptor": [c_void_p, c_int, c_int, c_int, _INTS, _INTS, _INTS],
    "cudnnPoolingForward": [c_void_p] * 8,
    "cudnnBatchNormalizationForwardInference": [c_void_p, c_int, *[c_void_p] * 11, c_double],
}

# The result and argument types of the others.
QUERIES: dict[str, tuple[Any, list[Any]]] = {
    "cudnnGetVersion": (c_size_t, []),
    "cudnnGetErrorString": (c_char_p, [c_int]),
    "cudnnGetLastErrorString": (None, [c_char_p, c_size_t]),
}


class Cudnn(Library):
    def __init__(self, dll: ctypes.CDLL) -> None:
        super().__init__(dll, SIGNATURES, self._failure)
        number = self._query("cudnnGetVersion")
        self.version: tuple[int, int, int] = number // 10000, number // 100 % 100, number % 100

    def _query(self, name: str, *arguments: Any) -> Any:
        function = self.dll[name]
        function.restype, function.argtypes = QUERIES[name]
        return function(*arguments)

    def _failure(self, function: str, status: int) -> LibraryError:
        reason = ctypes.create_string_buffer(512)
        self._query("cudnnGetLastErrorString", reason, len(reason))
        parts = self._query("cudnnGetErrorString", status), reason.value.strip()
        detail = b": ".join(filter(None, parts)).decode(errors="replace")
        return LibraryError(function, status, detail)


def is_refusal(error: LibraryError) -> bool:
    """Whether cuDNN declined the work, rather than failed at it. Statuses come in thousands."""
    return error.status // 1000 * 1000 == Status.NOT_SUPPORTED
