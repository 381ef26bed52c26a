"""Convolution. Its three directions are each other's gradients, so it differentiates to any order.

An operator's `geometry` is the padding before and after, the stride and the dilation of each axis.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.torch.bridge import Bridge, no_second_derivative
from dnnbackend.torch.tensors import PerAxis, autocast, empty_image, per_axis, sizes_of

_SLOPE_SHOWS_IN_RESULT = ("relu", "relu6", "clipped_relu", "band_pass", "leaky_relu")


def _geometry(
    x: Tensor, w: Tensor, stride: PerAxis, padding: PerAxis | str, dilation: PerAxis
) -> list[int]:
    strides, dilations = per_axis("stride", stride, x), per_axis("dilation", dilation, x)
    if w.dim() != x.dim() or min(strides) < 1:
        raise dnn.InvalidArgumentError(f"w {w.shape} and stride {stride} do not fit x {x.shape}")
    if padding == "same":
        axes = zip(sizes_of(x)[2:], sizes_of(w)[2:], strides, dilations, strict=True)
        totals = [max(d * (k - 1) - (size - 1) % s, 0) for size, k, s, d in axes]
        pads = [(total // 2, total - total // 2) for total in totals]
    elif padding == "valid":
        pads = [(0, 0)] * len(strides)
    elif isinstance(padding, str):
        raise dnn.InvalidArgumentError(f"padding cannot be {padding!r}; choose from same, valid")
    else:
        pads = [(pad, pad) for pad in per_axis("padding", padding, x)]
    return [n for pad, s, d in zip(pads, strides, dilations, strict=True) for n in (*pad, s, d)]


def _axes(geometry: Sequence[int]) -> list[Sequence[int]]:
    return [geometry[at : at + 4] for at in range(0, len(geometry), 4)]


@functools.lru_cache(1024)
def _descriptor(groups: int, *geometry: int) -> dnn.ConvolutionDescriptor:
    before, after, stride, dilation = zip(*_axes(geometry), strict=True)
    return dnn.ConvolutionDescriptor(
        tuple(zip(before, after, strict=True)), stride, dilation, groups
    )


def _empty_y(x: Tensor, w: Tensor, geometry: Sequence[int], *_: Any) -> Tensor:
    axes = zip(x.shape[2:], w.shape[2:], _axes(geometry), strict=True)
    sizes = [(n + lo + hi - d * (k - 1) - 1) // s + 1 for n, k, (lo, hi, s, d) in axes]
    # Where the filter does not fit, the library says why.
    return empty_image([x.shape[0], w.shape[0], *[max(size, 0) for size in sizes]], x, w)


def _empty_gradient(a: Tensor, b: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    return empty_image(shape, a, b)


@torch.library.custom_op("dnnbackend::convolve", mutates_args=())
def _forward(
    x: Tensor,
    w: Tensor,
    geometry: Sequence[int],
    groups: int,
    bias: Tensor | None,
    side_input: Tensor | None,
    activation: str | None,
) -> Tensor:
    on, y, conv = Bridge(x), _empty_y(x, w, geometry), _descriptor(groups, *geometry)
    if bias is None and side_input is None and activation is None:
        on.support.convolve(on(x), on(w), conv, **on.into(y))
    else:
        parts = {"bias": on(bias), "side_input": on(side_input), "activation": activation}
        on.support.fused_convolve(on(x), on(w), conv, **parts, **on.into(y))
    return y


@torch.library.custom_op("dnnbackend::convolve_backward_data", mutates_args=())
def _data(
    dy: Tensor, w: Tensor, shape: Sequence[int], geometry: Sequence[int], groups: int
) -> Tensor:
    on, dx, conv = Bridge(dy), _empty_gradient(dy, w, shape), _descriptor(groups, *geometry)
    on.support.convolve_backward_data(on(dy), on(w), conv, shape, **on.into(dx))
    return dx


@torch.library.custom_op("dnnbackend::convolve_backward_filter", mutates_args=())
def _filter(
    x: Tensor, dy: Tensor, shape: Sequence[int], geometry: Sequence[int], groups: int
) -> Tensor:
    on, dw, conv = Bridge(x), _empty_gradient(x, dy, shape), _descriptor(groups, *geometry)
    on.support.convolve_backward_filter(on(x), on(dy), conv, shape, **on.into(dw))
    return dw


@torch.library.custom_op("dnnbackend::activate_backward", mutates_args=())
def _activate_backward(z: Tensor, y: Tensor, dy: Tensor, activation: str) -> Tensor:
    on, dz = Bridge(y), torch.empty_like(y)
    on.support.activate_backward(on(z), on(y), on(dy), activation, **on.into(dz))
    return dz


def _save_forward(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, w, geometry, groups, bias, side_input, ctx.activation = inputs
    ctx.settings = geometry, groups
    # Only what the backward pass reads is saved, so the rest may be changed in place.
    if ctx.activation is None:
        ctx.save_for_backward(x, w)
    elif ctx.activation in _SLOPE_SHOWS_IN_RESULT:
        ctx.save_for_backward(x, w, output)
    else:
        ctx.save_for_backward(x, w, output, bias, side_input)


def _forward_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, w, *kept), needs = ctx.saved_tensors, ctx.needs_input_grad
    if kept:
        y, *addends = kept
        z = _forward(x, w, *ctx.settings, *addends, None) if addends else y
        dy = _activate_backward(z, y, dy, ctx.activation)
    dx = _data(dy, w, x.shape, *ctx.settings) if needs[0] else None
    dw = _filter(x, dy, w.shape, *ctx.settings) if needs[1] else None
    dbias = dy.sum([0, *range(2, dy.dim())]) if needs[4] else None
    return dx, dw, None, None, dbias, dy if needs[5] else None, None


def _save_pair(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[3:]


def _data_gradients(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    (dy, w), needs = ctx.saved_tensors, ctx.needs_input_grad
    ddy = _forward(ddx, w, *ctx.settings, None, None, None) if needs[0] else None
    dw = _filter(ddx, dy, w.shape, *ctx.settings) if needs[1] else None
    return ddy, dw, None, None, None


def _filter_gradients(ctx: Any, ddw: Tensor) -> tuple[Tensor | None, ...]:
    (x, dy), needs = ctx.saved_tensors, ctx.needs_input_grad
    dx = _data(dy, ddw, x.shape, *ctx.settings) if needs[0] else None
    ddy = _forward(x, ddw, *ctx.settings, None, None, None) if needs[1] else None
    return dx, ddy, None, None, None


_forward.register_fake(_empty_y)
_data.register_fake(_empty_gradient)
_filter.register_fake(_empty_gradient)
_activate_backward.register_fake(lambda z, y, dy, activation: torch.empty_like(y))
_forward.register_autograd(_forward_gradients, setup_context=_save_forward)
_data.register_autograd(_data_gradients, setup_context=_save_pair)
_filter.register_autograd(_filter_gradients, setup_context=_save_pair)
_activate_backward.register_autograd(no_second_derivative("a fused activation"))


def fused_convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    side_input: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`activation(convolve(x, w, bias) + side_input)`, in one call."""
    x, w, bias, side_input = autocast(x, w, bias, side_input)
    geometry = _geometry(x, w, stride, padding, dilation)
    y: Tensor = _forward(x, w, geometry, groups, bias, side_input, activation)
    return y


def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`, `conv2d` or `conv3d`, by the rank of the batch `x`."""
    return fused_convolve(x, w, bias, stride, padding, dilation, groups)


def convolve_transposed(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """`conv_transpose1d`, `2d` or `3d`. Each `output_padding` is smaller than its stride."""
    x, w, bias = autocast(x, w, bias)
    geometry = _geometry(x, w, stride, padding, dilation)
    extras = per_axis("output_padding", output_padding, x)
    (batch, _, *image), (_, filters, *window) = sizes_of(x), sizes_of(w)
    axes = zip(image, window, extras, _axes(geometry), strict=True)
    sizes = [
        (n - 1) * s - lo - hi + d * (k - 1) + extra + 1 for n, k, extra, (lo, hi, s, d) in axes
    ]
    if any(size < 1 for size in sizes):
        raise dnn.InvalidArgumentError(f"padding {padding} leaves nothing of x {x.shape}")
    y: Tensor = _data(x, w, [batch, filters * groups, *sizes], geometry, groups)
    return y if bias is None else y + bias.view(-1, *[1] * len(sizes))
