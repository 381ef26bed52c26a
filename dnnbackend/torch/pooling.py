"""Pooling. `geometry` is a flat list with three numbers per axis: window, stride and padding.

`dilation` comes last and is optional, because programs that were exported without it must load.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.torch.bridge import no_second_derivative, run
from dnnbackend.torch.operators import Operator
from dnnbackend.torch.tensors import PerAxis, empty_image, may_be_differentiated, per_axis


@functools.lru_cache(1024)
def _descriptor(
    mode: str, ceil_mode: bool, geometry: tuple[int, ...], dilation: tuple[int, ...]
) -> dnn.PoolingDescriptor:
    window, stride, padding = geometry[::3], geometry[1::3], geometry[2::3]
    return dnn.PoolingDescriptor(mode, window, stride, padding, ceil_mode, dilation=dilation or 1)


def _window_count(size: int, window: int, stride: int, pad: int, ceil_mode: bool) -> int:
    """Repeats the library's rule for the output size, for `torch.compile`'s symbolic sizes."""
    count = (size + 2 * pad - window + (stride - 1 if ceil_mode else 0)) // stride + 1
    return max(count - 1 if (count - 1) * stride >= size + pad else count, 0)


def _empty_forward(
    x: Tensor,
    mode: str,
    ceil_mode: bool,
    geometry: Sequence[int],
    keeps_reserve: bool,
    dilation: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    windows = geometry[::3]
    if dilation:
        windows = [step * (taps - 1) + 1 for taps, step in zip(windows, dilation, strict=True)]
    axes = zip(x.shape[2:], windows, geometry[1::3], geometry[2::3], strict=True)
    y = empty_image([*x.shape[:2], *[_window_count(*axis, ceil_mode) for axis in axes]], x)
    return y, torch.empty_like(y if keeps_reserve else y[:0], dtype=torch.int32)


def _run_forward(
    x: Tensor,
    mode: str,
    ceil_mode: bool,
    geometry: Sequence[int],
    keeps_reserve: bool,
    dilation: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    pooling = _descriptor(mode, ceil_mode, tuple(geometry), tuple(dilation or ()))
    y, reserve = _empty_forward(x, mode, ceil_mode, geometry, keeps_reserve, dilation)
    if keeps_reserve:
        run("pool_training", x, pooling, out=(y, reserve))
    else:
        run("pool", x, pooling, out=y)
    return y, reserve


def _run_backward(
    x: Tensor,
    dy: Tensor,
    reserve: Tensor,
    mode: str,
    ceil_mode: bool,
    geometry: Sequence[int],
    dilation: Sequence[int] | None = None,
) -> Tensor:
    pooling = _descriptor(mode, ceil_mode, tuple(geometry), tuple(dilation or ()))
    dx, kept = empty_image(x.shape, x), reserve if mode == "max" else None
    # An average, or a maximum with its reserve, does not depend on the values of y. Saving y would
    # forbid the in-place activation that often follows, so dy stands in for it.
    return run("pool_backward", x, dy, dy, pooling, reserve=kept, out=dx)


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    x, *settings, _, dilation = inputs
    ctx.settings = *settings, dilation
    ctx.save_for_backward(x, output[1])
    ctx.set_materialize_grads(False)  # or a kernel would fill the reserve's gradient with zeros


def _gradients(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    x, reserve = ctx.saved_tensors
    dx = None if dy is None else _backward(x, dy, reserve, *ctx.settings)
    return dx, *[None] * (len(ctx.needs_input_grad) - 1)


_forward = Operator("pool", _run_forward, _empty_forward)
_backward = Operator("pool_backward", _run_backward, lambda x, *_: empty_image(x.shape, x))
_forward.register_autograd(_gradients, _save)
_backward.register_autograd(no_second_derivative("pooling"))


def pool(
    x: Tensor,
    mode: str,
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    dilation: PerAxis = 1,
) -> Tensor:
    """Computes max or average pooling over 1 to 3 spatial axes. It has no second derivative.

    Args:
        x: The input, `(N, C, *spatial)`.
        mode: "max", "average", or "average_inclusive" to count the padding in the divisor.
        window: One size for all spatial axes, or one for each.
        stride: Given like `window`. None means the window's size.
        padding: Added to both sides of each axis, given like `window`.
        ceil_mode: Whether to round the output size up instead of down, as in PyTorch.
        dilation: The spacing of the window's taps, given like `window`.

    Returns:
        The result, `(N, C, *output_spatial)`. It is channels-last if `x` is.

    Raises:
        InvalidArgumentError: A setting is invalid, or does not fit the shape of `x`.
        UnsupportedError: The backend cannot run this problem.
    """
    windows = per_axis("window", window, x)
    strides = windows if stride is None else per_axis("stride", stride, x)
    axes = zip(windows, strides, per_axis("padding", padding, x), strict=True)
    keeps_reserve = mode == "max" and may_be_differentiated(x)
    geometry = [n for axis in axes for n in axis]
    steps = None if dilation == 1 else per_axis("dilation", dilation, x)
    y: Tensor = _forward(x, mode, ceil_mode, geometry, keeps_reserve, steps)[0]
    return y
