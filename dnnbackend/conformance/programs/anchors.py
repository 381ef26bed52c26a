"""The functions that every run includes: common blocks, and writes that forbid rewrites."""

from collections.abc import Iterator

import attrs

from dnnbackend.conformance.programs.case import ProgramCase
from dnnbackend.ops.batch_norm import parameter_dtype
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import TensorSpec

_CONVOLUTIONS = """
    norm, same = BatchNorm(scale, offset, mean, positive, 0.5), ConvolutionDescriptor(padding=1)
    y = support.batch_norm_inference(support.convolve(x, w, same), norm)
    y = support.activate(support.elementwise('add', y, x), 'relu')
    both = support.concatenate([x, y])
    z = support.activate(support.batch_norm_inference(y, norm), 'relu')
    return both, support.convolve(z, w, same)
"""
_ATTENTION = """
    q, k, v = support.linear(x, wq, bias=bias), support.linear(x, wk), support.linear(x, wv)
    y = support.attention(q[:, None], k[:, None], v[:, None])[:, 0]
    y = support.elementwise('multiply', support.linear(y, wq, bias=bias), gain)
    return support.layer_norm(support.elementwise('add', x, y)), k
"""
_OVERWRITES = """
    y = support.convolve(x, w, ConvolutionDescriptor(padding=1))
    support.elementwise('subtract', 1.0, x[1:], out=x[1:])
    y = support.activate(y, 'relu')
    both = support.concatenate([y, x])
    support.activate(y[:, 4:], 'sigmoid', out=y[:, 4:])
    return support.concatenate([y, x]), both[:, 2:], x
"""
_COPIES = """
    y = support.activate(x[:, :, ::-1], 'tanh')
    copy = support.transform(y)
    support.activate(y[1:], 'relu', out=y[1:])
    z = support.elementwise('subtract', copy, y)
    return z, support.elementwise('add', support.activate(x[::-1], 'abs'), x, out=x)
"""


def program_anchors(dtype: DType) -> Iterator[ProgramCase]:
    image, w = (TensorSpec.packed(s, dtype, "channels_last") for s in ((2, 8, 5, 4), (8, 8, 3, 3)))
    vector = TensorSpec((8,), parameter_dtype(dtype))
    norm = dict.fromkeys(["scale", "offset", "mean", "positive"], vector)
    yield (block := ProgramCase(_CONVOLUTIONS, {"x": image}, {"w": w, **norm}))
    yield attrs.evolve(block, freeze=False)
    yield ProgramCase(_OVERWRITES, {"x": image}, {"w": w})
    yield ProgramCase(_COPIES, {"x": image})
    weights = dict.fromkeys(["wq", "wk", "wv"], TensorSpec((8, 8), dtype))
    vectors = dict.fromkeys(["bias", "gain"], TensorSpec((8,), dtype))
    yield ProgramCase(_ATTENTION, {"x": TensorSpec((2, 5, 8), dtype)}, weights | vectors)
