from types import SimpleNamespace

import pytest
from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend.conformance.case import Data
from dnnbackend.cuda import overlap
from dnnbackend.cuda.device import compile_cubin

DIRECTIONS = range(6)  # indices into `directions`
HALVES = st.sampled_from(["float16", "bfloat16"])
KINDS_OF_DATA = st.sampled_from([Data.NORMAL, Data.INTEGERS, Data.NON_FINITE])
NOT_OURS = "eng*", "*_layout", "as_*", "*_pad", "unfused", "accumulate_after", "im2col"
LAYER_KERNELS = "pipelined*", "direct*"
H100 = {"capability": 90, "multiprocessors": 132, "shared_bytes": 227 << 10}
A100 = {"capability": 80, "multiprocessors": 108, "shared_bytes": 163 << 10}


def compiled_first_choice(runners, gpu, problem, caplog):
    """Its name, once NVRTC has compiled it with its set-up before its wait. No GPU is needed."""
    pytest.importorskip("cuda.bindings")
    codes = []

    def kernel(source, name):
        if gpu is H100:
            codes.append(compile_cubin(overlap.adapted(source, name), "sm_90a"))
        else:
            codes.append(compile_cubin(source, "sm_80"))

    device = SimpleNamespace(**gpu, kernel=kernel, driver=SimpleNamespace(bare=lambda name: None))
    first = next(runners(device, problem))
    with caplog.at_level("INFO", "dnnbackend"):
        first.prepare()
    assert [code[:4] for code in codes] == [b"\x7fELF"]
    assert "cannot overlap" not in caplog.text
    return first.name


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


def sliced(shape, dtype, spare):
    """Some of the channels of a wider tensor."""
    wider = shape[0], shape[1] + spare, *shape[2:]
    return dnn.TensorSpec(shape, dtype, last(wider, dtype).strides if shape[2:] else (wider[1], 1))


def layer_problem(
    support, x, w, conv=None, dtype="float16", spare=0, has_side=True, activation="silu"
):
    """A linear layer or a convolution with an epilogue. Its images have `spare` more channels."""
    y = sliced(conv.output_shape(x, w) if conv else (x[0], w[0]), dtype, spare)
    parts = {"bias": dnn.TensorSpec(w[:1], dtype), "activation": activation, "out": y}
    if has_side:
        parts["side_input"] = sliced(y.shape, dtype, 2 * spare)
    operands = sliced(x, dtype, spare), sliced(w, dtype, 0)
    if conv:
        return support.problem("fused_convolve", *operands, conv, **parts)
    return support.problem("linear", *operands, **parts)


def tiled_transposed(support, x, w, dtype="float16"):
    """Its stride is its window, its filters are as a program packs them, and it writes a slice."""
    first, second, *others = last((w[1], w[0], *w[2:]), dtype).strides
    operands = sliced(x, dtype, 8), dnn.TensorSpec(w, dtype, (second, first, *others))
    y = x[0], w[1], *(size * taps for size, taps in zip(x[2:], w[2:], strict=True))
    parts = {"bias": dnn.TensorSpec(w[1:2], dtype), "activation": "silu"}
    conv = dnn.ConvolutionDescriptor(stride=w[2:])
    return support.problem("convolve_transposed", *operands, conv, **parts, out=sliced(y, dtype, 8))
