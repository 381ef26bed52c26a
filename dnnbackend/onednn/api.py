"""The functions that we call in oneDNN, and the errors that they give."""

import ctypes
from ctypes import POINTER, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_uint, c_void_p
from typing import Any

from dnnbackend import LibraryError, UnsupportedError
from dnnbackend.binding import Library, Owned
from dnnbackend.onednn.enums import Setting, Status
from dnnbackend.onednn.threads import Threads

Dims = c_int64 * 12


class Version(ctypes.Structure):
    _fields_ = (
        ("major", c_int),
        ("minor", c_int),
        ("patch", c_int),
        ("hash", c_char_p),
        ("cpu_runtime", c_uint),
        ("gpu_runtime", c_uint),
    )


class ExecArg(ctypes.Structure):
    _fields_ = ("arg", c_int), ("memory", c_void_p)


_P, _OUT, _DIMS = c_void_p, POINTER(c_void_p), POINTER(c_int64)
_OWNED = "engine", "stream", "memory", "memory_desc", "post_ops", "primitive"

# What each kind of primitive descriptor takes, after the engine and before the attributes.
_DESCRIPTIONS: dict[str, list[Any]] = {
    "convolution_forward": [c_int, c_int, *[_P] * 4, *[_DIMS] * 4],
    "convolution_backward_data": [c_int, *[_P] * 3, *[_DIMS] * 4, _P],
    "convolution_backward_weights": [c_int, *[_P] * 4, *[_DIMS] * 4, _P],
    "deconvolution_forward": [c_int, c_int, *[_P] * 4, *[_DIMS] * 4],
    "matmul": [_P] * 4,
    "binary": [c_int, _P, _P, _P],
    "eltwise_forward": [c_int, c_int, _P, _P, c_float, c_float],
    "eltwise_backward": [c_int, _P, _P, _P, c_float, c_float, _P],
    "softmax_forward": [c_int, c_int, _P, _P, c_int],
    "softmax_backward": [c_int, _P, _P, _P, c_int, _P],
    "pooling_forward": [c_int, c_int, _P, _P, *[_DIMS] * 5],
    "pooling_backward": [c_int, _P, _P, *[_DIMS] * 5, _P],
    "resampling_forward": [c_int, c_int, POINTER(c_float), _P, _P],
    "resampling_backward": [c_int, POINTER(c_float), _P, _P, _P],
    "reduction": [c_int, _P, _P, c_float, c_float],
    "lrn_forward": [c_int, c_int, _P, _P, c_int64, *[c_float] * 3],
    "lrn_backward": [c_int, _P, _P, _P, c_int64, *[c_float] * 3, _P],
    "batch_normalization_forward": [c_int, _P, _P, c_float, c_uint],
    "batch_normalization_backward": [c_int, _P, _P, _P, c_float, c_uint, _P],
    "layer_normalization_forward": [c_int, _P, _P, _P, c_float, c_uint],
    "layer_normalization_backward": [c_int, *[_P] * 4, c_float, c_uint, _P],
    "vanilla_rnn_forward": [c_int, c_int, c_int, *[_P] * 7, c_uint, c_float, c_float],
    "vanilla_rnn_backward": [c_int, c_int, c_int, *[_P] * 14, c_uint, c_float, c_float, _P],
    "lstm_forward": [c_int, c_int, *[_P] * 11, c_uint],
    "lstm_backward": [c_int, c_int, *[_P] * 22, c_uint, _P],
    "lbr_gru_forward": [c_int, c_int, *[_P] * 7, c_uint],
    "lbr_gru_backward": [c_int, c_int, *[_P] * 14, c_uint, _P],
}

# The argument types of the functions that return a status.
SIGNATURES: dict[str, list[Any]] = {
    **{f"dnnl_{kind}_destroy": [_P] for kind in (*_OWNED, "primitive_attr", "primitive_desc")},
    "dnnl_engine_create": [_OUT, c_int, c_size_t],
    "dnnl_stream_create": [_OUT, _P, c_uint],
    "dnnl_memory_desc_create_with_strides": [_OUT, c_int, _DIMS, c_int, _DIMS],
    "dnnl_memory_desc_create_with_tag": [_OUT, c_int, _DIMS, c_int, c_int],
    "dnnl_memory_desc_clone": [_OUT, _P],
    "dnnl_memory_create": [_OUT, _P, _P, _P],
    "dnnl_memory_set_data_handle": [_P, _P],
    "dnnl_post_ops_create": [_OUT],
    "dnnl_post_ops_append_eltwise": [_P, c_int, c_float, c_float],
    "dnnl_post_ops_append_binary": [_P, c_int, _P],
    "dnnl_post_ops_append_sum": [_P, c_float, c_int32, c_int],
    "dnnl_primitive_attr_create": [_OUT],
    "dnnl_primitive_attr_set_fpmath_mode": [_P, c_int],
    "dnnl_primitive_attr_set_scratchpad_mode": [_P, c_int],
    "dnnl_primitive_attr_set_post_ops": [_P, _P],
    **{
        f"dnnl_{kind}_primitive_desc_create": [_OUT, _P, *arguments, _P]
        for kind, arguments in _DESCRIPTIONS.items()
    },
    "dnnl_reorder_primitive_desc_create": [_OUT, *[_P] * 5],
    "dnnl_primitive_desc_query": [_P, c_int, c_int, _P],
    "dnnl_primitive_create": [_OUT, _P],
    "dnnl_primitive_execute": [_P, _P, c_int, POINTER(ExecArg)],
}

# The result and argument types of the others.
QUERIES: dict[str, tuple[Any, list[Any]]] = {
    "dnnl_version": (POINTER(Version), []),
    "dnnl_memory_desc_equal": (c_int, [_P, _P]),
    "dnnl_memory_desc_get_size": (c_size_t, [_P]),
    "dnnl_primitive_desc_query_md": (_P, [_P, c_int, c_int]),
}


def _error(function: str, status: int) -> Exception:
    """Only the creation of a descriptor or a primitive can decline work."""
    name = {each.value: each.name.lower() for each in Status}.get(status, "an unknown status")
    if status in (Status.UNIMPLEMENTED, Status.INVALID_ARGUMENTS) and "_create" in function:
        return UnsupportedError(f"{function} gave {name}")
    return LibraryError(function, status, name)


class OneDnn(Library):
    """One copy of the library, with its CPU engine."""

    def __init__(self, dll: ctypes.CDLL) -> None:
        super().__init__(dll, SIGNATURES, _error)
        self.threads = Threads(dll)
        self.engine = self.new("engine", "create", Setting.CPU, 0)

    def __getattr__(self, name: str) -> Any:
        return query(self.dll, name) if name in QUERIES else super().__getattr__(name)

    def new(self, kind: str, verb: str, *arguments: Any, prefix: str = "") -> Owned:
        """Calls `dnnl_PREFIXKIND_VERB`, whose first argument receives the new object."""
        create = getattr(self, f"dnnl_{prefix}{kind}_{verb}")
        destroy = getattr(self, f"dnnl_{kind}_destroy")
        return Owned(f"dnnl_{kind}", lambda made: create(made, *arguments), destroy)


def query(dll: ctypes.CDLL, name: str) -> Any:
    function = getattr(dll, name)
    function.restype, function.argtypes = QUERIES[name]
    return function
