"""Attention, and PyTorch's fused transformer layers."""

from typing import Any

import dnnbackend as dnn
from dnnbackend import Tensor
from dnnbackend.torch.compiler.translations.table import translates
from dnnbackend.torch.compiler.writer import Writer, require


@translates("scaled_dot_product_attention")
def _attention(
    ops: Writer,
    y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> None:
    require(not dropout, "it has dropout")
    q, k, v, y = (each[(None,) * (4 - each.ndim)] for each in (q, k, v, y))
    ops.attention(q, k, v, mask=mask, causal=is_causal, scale=scale, out=y)


# Attention inside another function, such as `multi_head_attention_forward`, has chosen its kernel.


@translates("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    ops: Writer, y: Tensor, q: Tensor, k: Tensor, v: Tensor, *flags: Any, **keywords: Any
) -> None:
    _attention(ops, y, q, k, v, keywords.get("attn_mask"), *flags[:2], scale=keywords.get("scale"))


@translates("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _biased_attention(ops: Writer, y: Tensor, *arguments: Any, scale: float | None = None) -> None:
    q, k, v, mask, _, *flags = arguments
    _attention(ops, y, q, k, v, mask, *flags[:2], scale=scale)


@translates("_native_multi_head_attention")
def _multi_head_attention(ops: Writer, y: Tensor, *arguments: Any) -> None:
    inputs, (width, heads, w_in, bias_in, w_out, bias_out) = arguments[:3], arguments[3:9]
    require(arguments[9:10] in ((), (None,)), "it has a mask")

    def split(x: Tensor) -> Tensor:
        return x.reshape((*x.shape[:2], heads, -1)).permute((0, 2, 1, 3))

    def projected(x: Tensor, rows: slice) -> Tensor:
        result = ops.empty(dnn.TensorSpec(x.shape, x.dtype))
        return split(ops.linear(x, w_in[rows], bias=bias_in[rows], out=result))

    q, k, v = (projected(x, slice(at * width, (at + 1) * width)) for at, x in enumerate(inputs))
    ops.attention(q, k, v, out=split(mixed := ops.empty(dnn.TensorSpec(y.shape, y.dtype))))
    ops.linear(mixed, w_out, bias=bias_out, out=y)


@translates("_transformer_encoder_layer_fwd")
def _encoder_layer(ops: Writer, y: Tensor, x: Tensor, *arguments: Any) -> None:
    attention, (uses_gelu, norms_first, epsilon) = arguments[:6], arguments[6:9]
    norms, (w_in, bias_in, w_out, bias_out) = (arguments[9:11], arguments[11:13]), arguments[13:17]
    gelu = "gelu" if y.device.is_host else "gelu_tanh"  # as in PyTorch's kernels for this layer

    def attend(x: Tensor) -> Tensor:
        _multi_head_attention(ops, result := ops.like(y), x, x, x, *attention, *arguments[17:18])
        return result

    def feed_forward(x: Tensor) -> Tensor:
        hidden = ops.empty(dnn.TensorSpec((*x.shape[:-1], w_in.shape[0]), x.dtype))
        ops.linear(x, w_in, bias=bias_in, activation=gelu if uses_gelu else "relu", out=hidden)
        return ops.linear(hidden, w_out, bias=bias_out, out=ops.like(y))

    for branch, norm, result in (attend, norms[0], ops.like(y)), (feed_forward, norms[1], y):
        if norms_first:
            normalised = ops.layer_norm(x, *norm, epsilon=epsilon, out=ops.like(y))
            x = ops.elementwise("add", x, branch(normalised), out=result)
        else:
            total = ops.elementwise("add", x, branch(x), out=ops.like(y))
            x = ops.layer_norm(total, *norm, epsilon=epsilon, out=result)
