"""The functions that we call in cuDNN, and the errors that they give."""

import ctypes
from ctypes import (
    POINTER,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint,
    c_ulonglong,
    c_void_p,
)
from typing import Any

from dnnbackend.binding import Library
from dnnbackend.cuda.enums import Status
from dnnbackend.errors import LibraryError

_OUT, _INTS, _SIZE = POINTER(c_void_p), POINTER(c_int), POINTER(c_size_t)
_KINDS = "Tensor", "Activation", "Pooling", "Dropout", "RNN", "RNNData", "CTCLoss"

# Groups of arguments that several functions share.
_SPACE = c_size_t, c_void_p  # a buffer's size and address
_NORM = c_void_p, c_int, c_int  # the handle, the mode, and what is fused
_NORM_END = c_double, *[c_void_p] * 3, *[c_void_p, c_size_t] * 2  # from epsilon on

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
    **{f"cudnnCreate{kind}Descriptor": [_OUT] for kind in _KINDS},
    **{f"cudnnDestroy{kind}Descriptor": [c_void_p] for kind in _KINDS},
    "cudnnSetTensorNdDescriptor": [c_void_p, c_int, c_int, _INTS, _INTS],
    # Pooling
    "cudnnSetPoolingNdDescriptor": [c_void_p, c_int, c_int, c_int, _INTS, _INTS, _INTS],
    "cudnnPoolingForward": [c_void_p] * 8,
    "cudnnPoolingBackward": [c_void_p] * 12,
    # Batch norm
    "cudnnSetActivationDescriptor": [c_void_p, c_int, c_int, c_double],
    "cudnnBatchNormalizationForwardInference": [c_void_p, c_int, *[c_void_p] * 11, c_double],
    "cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize": [*_NORM, *[c_void_p] * 5, _SIZE],
    "cudnnGetBatchNormalizationBackwardExWorkspaceSize": [*_NORM, *[c_void_p] * 7, _SIZE],
    "cudnnGetBatchNormalizationTrainingExReserveSpaceSize": [*_NORM, c_void_p, c_void_p, _SIZE],
    "cudnnBatchNormalizationForwardTrainingEx": [
        *_NORM,
        *[c_void_p] * 11,
        c_double,
        c_void_p,
        c_void_p,
        *_NORM_END,
    ],
    "cudnnBatchNormalizationBackwardEx": [*_NORM, *[c_void_p] * 19, *_NORM_END],
    # RNN
    "cudnnSetDropoutDescriptor": [c_void_p, c_void_p, c_float, c_void_p, c_size_t, c_ulonglong],
    "cudnnSetRNNDescriptor_v8": [c_void_p, *[c_int] * 12, c_void_p, c_uint],
    "cudnnSetRNNDataDescriptor": [c_void_p, *[c_int] * 5, _INTS, c_void_p],
    "cudnnGetRNNWeightSpaceSize": [c_void_p, c_void_p, _SIZE],
    "cudnnGetRNNWeightParams": [c_void_p, c_void_p, c_int, *_SPACE, c_int, *[c_void_p, _OUT] * 2],
    "cudnnGetRNNTempSpaceSizes": [c_void_p, c_void_p, c_int, c_void_p, _SIZE, _SIZE],
    "cudnnRNNForward": [c_void_p, c_void_p, c_int, _INTS, *[c_void_p] * 10, *_SPACE * 3],
    "cudnnRNNBackwardData_v8": [c_void_p, c_void_p, _INTS, *[c_void_p] * 13, *_SPACE * 3],
    "cudnnRNNBackwardWeights_v8": [c_void_p, c_void_p, c_int, _INTS, *[c_void_p] * 6, *_SPACE * 3],
    # CTC
    "cudnnSetCTCLossDescriptor_v9": [c_void_p, *[c_int] * 4],
    "cudnnGetCTCLossWorkspaceSize_v8": [c_void_p, c_int, *[c_void_p] * 3, _SIZE],
    "cudnnCTCLoss_v8": [c_void_p, c_int, *[c_void_p] * 3, *[_INTS] * 3, *[c_void_p] * 3, *_SPACE],
}

# The result and argument types of the functions that return no status.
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
    """Whether the status is in the NOT_SUPPORTED category. Each category spans 1000 codes."""
    return error.status // 1000 * 1000 == Status.NOT_SUPPORTED
