"""Scaled dot-product attention."""

import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.torch.bridge import run
from dnnbackend.torch.operators import differentiable
from dnnbackend.torch.signatures import type_checked
from dnnbackend.torch.tensors import autocast, may_be_differentiated, row_major_like, wide_dtype


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    training: bool,
) -> tuple[Tensor, Tensor]:
    # As in PyTorch's kernels, y is laid out like q, so that the heads can be joined without a copy.
    shape = *q.shape[:3], v.shape[3]
    y = torch.empty_like(q) if q.shape == shape else q.new_empty(shape)
    reserve = q.new_empty(shape[:3], dtype=wide_dtype(q)) if training else None
    method = "attention_training" if training else "attention"
    return run(method, q, k, v, mask=mask, causal=causal, scale=scale, out=(y, reserve))


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    dy: Tensor,
    mask: Tensor | None,
    reserve: Tensor,
    causal: bool,
    scale: float | None,
    needs_mask: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dmask = row_major_like(mask) if mask is not None and needs_mask else None
    settings = {"mask": mask, "causal": causal, "scale": scale, "mask_gradient": needs_mask}
    out = *map(torch.empty_like, (q, k, v)), dmask
    return run("attention_backward", q, k, v, y, dy, reserve=reserve, **settings, out=out)


_attention = differentiable("attention", _forward, _backward, "y reserve")


@type_checked
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Like `torch.nn.functional.scaled_dot_product_attention`. It has no second derivative.

    The operands are `(N, heads, T, features)`, or all lack the first one or two of those axes.
    `is_causal` combines with a mask, and a float mask may need its gradient. It follows autocast.

    Raises:
        InvalidArgumentError: The shapes, types, devices or head counts do not fit together.
        UnsupportedError: `dropout_p` is not 0, or the backend cannot run this problem.
    """
    if dropout_p:
        raise dnn.UnsupportedError(f"attention has no dropout, and dropout_p is {dropout_p}")
    if not 2 <= query.dim() == key.dim() == value.dim() <= 4:
        raise dnn.InvalidArgumentError(
            "query, key and value must all have 2, 3 or 4 axes, "
            f"not the shapes {query.shape}, {key.shape} and {value.shape}"
        )
    missing = 4 - query.dim()
    q, k, v = (each[(None,) * missing] for each in autocast(query, key, value))
    if not enable_gqa and k.shape[1] != 1 and k.shape[1] != q.shape[1]:
        raise dnn.InvalidArgumentError(
            f"query has {q.shape[1]} heads and key {k.shape[1]}, which needs enable_gqa"
        )
    if attn_mask is not None and attn_mask.is_floating_point():
        [attn_mask] = autocast(attn_mask)
    training = may_be_differentiated(q, k, v, attn_mask)
    y: Tensor = _attention(q, k, v, attn_mask, is_causal, scale, training)[0]
    return y[(0,) * missing]
