from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend.conformance.case import Data

DIRECTIONS = range(6)  # indices into `directions`
HALVES = st.sampled_from(["float16", "bfloat16"])
KINDS_OF_DATA = st.sampled_from([Data.NORMAL, Data.INTEGERS, Data.NON_FINITE])
NOT_OURS = "eng*", "*_layout", "as_*", "*_pad", "unfused", "accumulate_after", "im2col"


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
