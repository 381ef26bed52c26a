"""Convolutions and matrix products."""

from collections.abc import Sequence

import dnnbackend as dnn
from dnnbackend import Tensor
from dnnbackend.torch.compiler.translations.table import per_axis, translates
from dnnbackend.torch.compiler.writer import Writer, require


@translates("convolution")
def _convolution(
    ops: Writer,
    y: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> None:
    pads, strides, dilations, extra = (
        per_axis(each, x.ndim - 2) for each in (padding, stride, dilation, output_padding)
    )
    conv = dnn.ConvolutionDescriptor(pads, strides, dilations, groups)
    if is_transposed:
        ops.convolve_transposed(x, w, conv, output_padding=extra, bias=bias, out=y)
    elif bias is None:
        ops.convolve(x, w, conv, out=y)
    else:
        ops.bias_add(ops.convolve(x, w, conv, out=ops.like(y)), bias, out=y)


@translates("linear")
def _linear(ops: Writer, y: Tensor, x: Tensor, w: Tensor, bias: Tensor | None = None) -> None:
    if bias is None or bias.shape == y.shape[-1:]:
        ops.linear(x, w, bias=bias, out=y)
    else:
        ops.linear(x, w, side_input=bias.broadcast_to(y.shape), out=y)


@translates("mm bmm matmul")
def _matmul(ops: Writer, y: Tensor, a: Tensor, b: Tensor) -> None:
    if b.ndim == 2:
        ops.linear(a, b.permute((1, 0)), out=y)
    else:
        ops.matmul(a, b, out=y)


@translates("addmm baddbmm")
def _add_product(
    ops: Writer, y: Tensor, addend: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> None:
    require(alpha == 1 and beta, "it scales its product, or ignores its addend")
    if b.ndim == 2 and beta == 1:
        _linear(ops, y, a, b.permute((1, 0)), addend)
    else:
        _matmul(ops, product := ops.like(y), a, b)
        ops.elementwise("add", product, addend, b_scale=beta, out=y)
