from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend.conformance.case import Data

DIRECTIONS = range(6)  # indices into `directions`
HALVES = st.sampled_from(["float16", "bfloat16"])
KINDS_OF_DATA = st.sampled_from([Data.NORMAL, Data.INTEGERS, Data.NON_FINITE])
NOT_OURS = "eng*", "*_layout", "as_*", "*_pad", "unfused", "accumulate_after", "im2col"
LAYER_KERNELS = "pipelined*", "direct*"


def last(shape, dtype):
    return dnn.TensorSpec.packed(shape, dtype, "channels_last")


def directions(support, x, w, conv, dtype, layout="channels_last"):
    """A layer's problems: plain, accumulating and fused."""
    x, w, y = (
        dnn.TensorSpec.packed(each, dtype, layout) for each in (x, w, conv.output_shape(x, w))
    )
    bias = dnn.TensorSpec(w.shape[:1], dtype)
    residual = {"side_input": y, "activation": "relu"}
    return [
        support.problem("convolve", x, w, conv, out=y),
        support.problem("convolve_backward_data", y, w, conv, x.shape),
        support.problem("convolve_backward_filter", x, y, conv, w.shape),
        support.problem("convolve_backward_filter", x, y, conv, w.shape, accumulate=True),
        support.problem("fused_convolve", x, w, conv, bias=bias, out=y),
        support.problem("fused_convolve", x, w, conv, bias=bias, **residual, out=y),
    ]


def _sliced(shape, dtype, spare):
    """Some of the channels of a wider tensor."""
    wider = shape[0], shape[1] + spare, *shape[2:]
    return dnn.TensorSpec(shape, dtype, last(wider, dtype).strides if shape[2:] else (wider[1], 1))


def layer_problem(
    support, x, w, conv=None, dtype="float16", spare=0, has_side=True, activation="silu"
):
    """A linear layer or a convolution with an epilogue. Its images have `spare` more channels."""
    y = _sliced(conv.output_shape(x, w) if conv else (x[0], w[0]), dtype, spare)
    parts = {"bias": dnn.TensorSpec(w[:1], dtype), "activation": activation, "out": y}
    if has_side:
        parts["side_input"] = _sliced(y.shape, dtype, 2 * spare)
    operands = _sliced(x, dtype, spare), _sliced(w, dtype, 0)
    if conv:
        return support.problem("fused_convolve", *operands, conv, **parts)
    return support.problem("linear", *operands, **parts)
