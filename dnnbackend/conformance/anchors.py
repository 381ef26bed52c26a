"""Fixed cases that every run includes: the usual use, and the known hard ones."""

from collections.abc import Iterator
from typing import Any

from dnnbackend.conformance.case import Case, Data
from dnnbackend.ops import rnn as rnn_ops
from dnnbackend.ops.batch_norm import BatchNorm, parameter_dtype
from dnnbackend.ops.convolution import ConvolutionDescriptor
from dnnbackend.ops.lrn import LrnDescriptor
from dnnbackend.ops.pooling import PoolingDescriptor
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn_descriptor import RnnDescriptor
from dnnbackend.runtime.dtypes import FLOATS, DType, float32, int8, int16, int32, uint8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.support import DnnSupport

_COPIES = ("concatenate", "pad", "slice", "transform")
_TRAINING = ("convolve_backward_data", "convolve_backward_filter")
# The window, stride and groups of layers that libraries have kernels of their own for.
_LAYERS = ((1, 2, 1), (3, 2, 1), (3, 1, 4), (5, 1, 1), (7, 2, 1), (11, 4, 1))

_describe = DnnSupport().problem  # stating a problem needs no backend


def dtypes_of(operation: str) -> tuple[DType, ...]:
    """The types that an operation's first operand may have."""
    if operation in _COPIES:
        return (*FLOATS, int8, uint8, int16, int32)
    return (*FLOATS, int8) if operation in ("convolve", "fused_convolve") else FLOATS


def _convolution(operation: str, x: TensorSpec, w: TensorSpec, **settings: Any) -> Problem:
    conv = ConvolutionDescriptor(**settings)
    dy = x.like(conv.output_shape(x.shape, w.shape))
    if operation == "convolve_backward_data":
        return _describe(operation, dy, w, conv, x.shape)
    if operation == "convolve_backward_filter":
        return _describe(operation, x, dy, conv, w.shape)
    return _describe(operation, x, w, conv)


def _rnn(operation: str, dtype: DType, rnn: RnnDescriptor) -> Problem:
    x, params = TensorSpec((4, 3, rnn.input_size), dtype), TensorSpec([rnn.parameter_count], dtype)
    forward = rnn_ops.rnn_forward(x, params, None, None, rnn, False)
    if operation == "rnn_forward":
        return forward
    return rnn_ops.rnn_backward(x, params, None, None, forward.y, forward.y, None, None, rnn, None)


def typical(operation: str, dtype: DType) -> Case:
    """The operation as a network would use it, packed and channels-first."""

    def spec(*shape: int, dtype: DType = dtype) -> TensorSpec:
        return TensorSpec(shape, dtype)

    x, w, pooled, matrix = spec(2, 8, 8, 8), spec(8, 8, 3, 3), spec(2, 8, 4, 4), spec(8, 8)
    vector = spec(8, dtype=parameter_dtype(dtype))
    conv, norm = ConvolutionDescriptor(padding=1), BatchNorm(vector, vector, vector, vector)
    pooling, lrn = PoolingDescriptor("max", 2), LrnDescriptor(5, alpha=1)
    values: dict[str, Any] = {}
    if operation in ("convolve", *_TRAINING):
        return Case(_convolution(operation, x, w, padding=1))
    if operation.startswith("rnn"):
        return Case(_rnn(operation, dtype, RnnDescriptor("lstm", 8, 8)))
    if operation == "fused_convolve":
        bias = spec(8, dtype=float32 if dtype == int8 else dtype)
        return Case(_describe(operation, x, w, conv, bias=bias, activation="relu"))
    if operation == "ctc_loss":
        values = {"labels": [1, 2, 2, 3, 4], "label_lengths": [3, 2], "input_lengths": [8, 6]}
    arguments = {
        "separable_convolve": (x, spec(8, 1, 3, 3), spec(8, 8, 1, 1), conv),
        "convolve_quantized": (x, w.like(dtype=int8), vector, conv),
        "batch_norm_inference": (x, norm),
        "batch_norm_training": (x, norm),
        "batch_norm_backward": (x, x, norm, vector, vector),
        "pool": (x, pooling),
        "pool_training": (x, pooling),
        "pool_backward": (x, pooled, pooled, pooling),
        "lrn": (x, lrn),
        "lrn_backward": (x, x, x, lrn),
        "ctc_loss": (spec(8, 2, 5),),
        "activate": (x, "relu"),
        "activate_backward": (x, x, x, "relu"),
        "bias_add": (x, spec(8)),
        "elementwise": ("add", x, x),
        "matmul": (matrix, matrix),
        "matmul_quantized": (matrix, matrix.like(dtype=int8), vector),
        "concatenate": ([x, x],),
        "pad": (x, 1),
        "slice": (x, 1),
    }
    return Case(_describe(operation, *arguments.get(operation, (x,))), values)


def anchors(operation: str, dtype: DType) -> Iterator[Case]:
    usual = typical(operation, dtype)
    yield usual
    if operation in ("convolve", *_TRAINING):
        x, w = TensorSpec((2, 4, 7, 6), dtype), TensorSpec((6, 2, 3, 2), dtype)
        every_option = _convolution(operation, x, w, padding=1, stride=(2, 1), dilation=2, groups=2)
        yield Case(every_option, data=Data.INTEGERS)
        uneven = _convolution(operation, x, w, padding=((2, 0), (0, 1)), groups=2, flip_filter=True)
        yield Case(uneven, data=Data.INTEGERS)
        for window, stride, groups in _LAYERS:
            x, w = (
                TensorSpec((1, 4, 12, 12), dtype),
                TensorSpec((4, 4 // groups, window, window), dtype),
            )
            yield Case(
                _convolution(operation, x, w, padding=window // 2, stride=stride, groups=groups)
            )
        # TF32 shows in a short sum, and a narrow accumulator in a long one.
        short, long = TensorSpec((1, 8, 4, 4), dtype), TensorSpec((4, 64, 6, 6), dtype)
        yield Case(_convolution(operation, short, TensorSpec((8, 8, 1, 1), dtype)))
        yield Case(_convolution(operation, long, TensorSpec((64, 64, 3, 3), dtype), padding=1))
    elif operation.startswith("rnn"):
        for cell in "lstm", "gru":
            both_ways = _rnn(operation, dtype, RnnDescriptor(cell, 3, 4, bidirectional=True))
            yield Case(both_ways, {"lengths": [2, 4, 0]})
    elif operation == "batch_norm_training":
        yield Case(usual.problem, data=Data.LARGE_MEAN)
    elif operation.startswith(("pool", "activate")):
        yield Case(usual.problem, data=Data.INTEGERS)
        yield Case(usual.problem, data=Data.NON_FINITE)
    if operation == "pool_training":  # its indices do not fit a byte
        yield Case(
            _describe(operation, TensorSpec((1, 2, 18, 18), dtype), PoolingDescriptor("max", 2))
        )
