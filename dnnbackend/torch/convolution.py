"""Convolution. Its three directions are each other's gradients, so it has derivatives of any order.

`geometry` is a flat list with four numbers per axis: padding before and after, stride, dilation.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.torch.activation import activate_backward, result_to_save
from dnnbackend.torch.bridge import run
from dnnbackend.torch.operators import Operator
from dnnbackend.torch.tensors import PerAxis, autocast, empty_image, per_axis, sizes_of

_SLOPE_KNOWN_FROM_OUTPUT = ("relu", "relu6", "clipped_relu", "band_pass", "leaky_relu")


def _geometry(
    x: Tensor, w: Tensor, stride: PerAxis, padding: PerAxis | str, dilation: PerAxis
) -> list[int]:
    if type(stride) is type(padding) is type(dilation) is tuple:  # a module's, spared the rest
        count = len(stride)
        if count == len(padding) == len(dilation) == x.dim() - 2 == w.dim() - 2 and 0 < count < 4:
            geometry: list[int] = []
            for at in range(count):
                geometry += padding[at], padding[at], stride[at], dilation[at]
            if min(stride) > 0:
                return geometry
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
    # If the filter does not fit, clamp the size to 0 and let the library raise the error.
    return empty_image([x.shape[0], w.shape[0], *[max(size, 0) for size in sizes]], x, w)


def _empty_gradient(a: Tensor, b: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    return empty_image(shape, a, b)


def _run_forward(
    x: Tensor,
    w: Tensor,
    geometry: Sequence[int],
    groups: int,
    bias: Tensor | None,
    side_input: Tensor | None,
    activation: str | None,
) -> Tensor:
    y, conv = _empty_y(x, w, geometry), _descriptor(groups, *geometry)
    if bias is None and side_input is None and activation is None:
        return run("convolve", x, w, conv, out=y)
    parts = {"bias": bias, "side_input": side_input, "activation": activation}
    return run("fused_convolve", x, w, conv, **parts, out=y)


def _run_backward_data(
    dy: Tensor, w: Tensor, shape: Sequence[int], geometry: Sequence[int], groups: int
) -> Tensor:
    dx, conv = _empty_gradient(dy, w, shape), _descriptor(groups, *geometry)
    return run("convolve_backward_data", dy, w, conv, shape, out=dx)


def _run_backward_filter(
    x: Tensor, dy: Tensor, shape: Sequence[int], geometry: Sequence[int], groups: int
) -> Tensor:
    dw, conv = _empty_gradient(x, dy, shape), _descriptor(groups, *geometry)
    return run("convolve_backward_filter", x, dy, conv, shape, out=dw)


def _run_backward_bias(dy: Tensor) -> Tensor:
    return run("convolve_backward_bias", dy, out=dy.new_empty(dy.shape[1]))


def _save_forward(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, w, geometry, groups, bias, side_input, ctx.activation = inputs
    ctx.settings = geometry, groups
    # Only what the backward pass reads is saved, so the rest may be changed in place.
    if ctx.activation is None:
        ctx.save_for_backward(x, w)
    elif ctx.activation in _SLOPE_KNOWN_FROM_OUTPUT:
        ctx.save_for_backward(x, w, output)
    else:
        ctx.save_for_backward(x, w, result_to_save(output, ctx.activation), bias, side_input)


def _forward_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w, *for_activation = ctx.saved_tensors
    needs_x, needs_w, _, _, needs_bias, needs_side_input = ctx.needs_input_grad[:6]
    if for_activation:
        y, *addends = for_activation
        # Recompute the activation's input, unless its slope is known from the output.
        z = _forward(x, w, *ctx.settings, *addends, None) if addends else y
        dy = activate_backward(z, y, dy, ctx.activation)
    dx = _backward_data(dy, w, x.shape, *ctx.settings) if needs_x else None
    dw = _backward_filter(x, dy, w.shape, *ctx.settings) if needs_w else None
    dbias = _backward_bias(dy) if needs_bias else None
    dside = dy if needs_side_input else None
    return dx, dw, None, None, dbias, dside, None


def _save_pair(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[3:]


def _data_gradients(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    dy, w = ctx.saved_tensors
    needs_dy, needs_w = ctx.needs_input_grad[:2]
    ddy = _forward(ddx, w, *ctx.settings, None, None, None) if needs_dy else None
    dw = _backward_filter(ddx, dy, w.shape, *ctx.settings) if needs_w else None
    return ddy, dw, None, None, None


def _filter_gradients(ctx: Any, ddw: Tensor) -> tuple[Tensor | None, ...]:
    x, dy = ctx.saved_tensors
    needs_x, needs_dy = ctx.needs_input_grad[:2]
    dx = _backward_data(dy, ddw, x.shape, *ctx.settings) if needs_x else None
    ddy = _forward(x, ddw, *ctx.settings, None, None, None) if needs_dy else None
    return dx, ddy, None, None, None


def _save_shape(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _bias_gradients(ctx: Any, ddb: Tensor) -> Tensor:
    return ddb.view(-1, *[1] * (len(ctx.shape) - 2)).expand(ctx.shape)


_forward = Operator("convolve", _run_forward, _empty_y)
_backward_data = Operator("convolve_backward_data", _run_backward_data, _empty_gradient)
_backward_filter = Operator("convolve_backward_filter", _run_backward_filter, _empty_gradient)
_backward_bias = Operator(
    "convolve_backward_bias", _run_backward_bias, lambda dy: dy.new_empty(dy.shape[1])
)
_forward.register_autograd(_forward_gradients, _save_forward)
_backward_data.register_autograd(_data_gradients, _save_pair)
_backward_filter.register_autograd(_filter_gradients, _save_pair)
_backward_bias.register_autograd(_bias_gradients, _save_shape)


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
    """Computes `activation(convolve(x, w, bias) + side_input)` in one call.

    With an activation, it has no second derivative.

    Args:
        x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
        w: The filters, `(K, C // groups, *window)`.
        bias: Added to each output channel, `(K,)`.
        stride: One number for all spatial axes, or one for each.
        padding: The zeros on both sides of each axis, given like `stride`; or "same" or "valid".
        dilation: The spacing of the filter's taps, given like `stride`.
        groups: The number of groups that the channels are split into.
        side_input: Added before the activation. It has the result's shape.
        activation: The name of an `ActivationMode`, such as "relu".

    Returns:
        The result, `(N, K, *output_spatial)`. It is channels-last if `x` or `w` is.

    Raises:
        InvalidArgumentError: The shapes, types, devices or settings do not fit together.
        UnsupportedError: The backend cannot run this convolution.
    """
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
    """Convolves a batch, like `torch.nn.functional.conv1d`, `conv2d` or `conv3d`.

    It follows autocast, and has derivatives of any order.

    Args:
        x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes. The batch axis is required.
        w: The filters, `(K, C // groups, *window)`.
        bias: Added to each output channel, `(K,)`.
        stride: One number for all spatial axes, or one for each.
        padding: The zeros on both sides of each axis, given like `stride`; or "same" or "valid".
        dilation: The spacing of the filter's taps, given like `stride`.
        groups: The number of groups that the channels are split into.

    Returns:
        The result, `(N, K, *output_spatial)`. It is channels-last if `x` or `w` is.

    Raises:
        InvalidArgumentError: The shapes, types, devices or settings do not fit together.
        UnsupportedError: The backend cannot run this convolution.
    """
    return fused_convolve(x, w, bias, stride, padding, dilation, groups)


def _extended(x: Tensor, extras: Sequence[int], geometry: Sequence[int]) -> Tensor:
    """Each whole stride of output padding needs one more position, of zeros, in `x`."""
    amounts: list[int] = []
    for extra, (_, _, stride, dilation) in zip(extras, _axes(geometry), strict=True):
        if not 0 <= extra < max(stride, dilation):
            raise dnn.InvalidArgumentError(
                f"output_padding {extras} must be from 0 to less than the stride or the dilation"
            )
        amounts = [0, extra // stride, *amounts]
    return torch.nn.functional.pad(x, amounts) if any(amounts) else x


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
    """Computes a transposed convolution, like `torch.nn.functional.conv_transpose1d` to `3d`.

    Args:
        x: The input, `(N, C, *spatial)`, with 1 to 3 spatial axes.
        w: The filters, `(C, K // groups, *window)`.
        bias: Added to each output channel, `(K,)`.
        stride: One number for all spatial axes, or one for each.
        padding: Removed from both sides of each axis of the result, given like `stride`.
        output_padding: Added to the end of each axis of the result, given like `stride`. It must
            be smaller than the stride or the dilation.
        groups: The number of groups that the channels are split into.
        dilation: The spacing of the filter's taps, given like `stride`.

    Returns:
        The result, `(N, K, *output_spatial)`.

    Raises:
        InvalidArgumentError: The shapes, types, devices or settings do not fit together.
        UnsupportedError: The backend cannot run this convolution.
    """
    x, w, bias = autocast(x, w, bias)
    geometry = _geometry(x, w, stride, padding, dilation)
    extras = per_axis("output_padding", output_padding, x)
    batch, _, *image = sizes_of(x)
    _, filters, *window = sizes_of(w)
    axes = zip(image, window, extras, _axes(geometry), strict=True)
    sizes = [
        (n - 1) * s - lo - hi + d * (k - 1) + extra + 1 for n, k, extra, (lo, hi, s, d) in axes
    ]
    if any(size < 1 for size in sizes):
        raise dnn.InvalidArgumentError(f"padding {padding} leaves nothing of x {x.shape}")
    x = _extended(x, extras, geometry)
    y: Tensor = _backward_data(x, w, [batch, filters * groups, *sizes], geometry, groups)
    return y if bias is None else y + bias.view(-1, *[1] * len(sizes))
