"""Resizing, adaptive pooling and padding. None has a second derivative."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.torch.bridge import run
from dnnbackend.torch.operators import differentiable
from dnnbackend.torch.signatures import type_checked
from dnnbackend.torch.tensors import empty_image, may_be_differentiated, per_axis, sizes_of

_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}  # by the rank of x


def _checked(name: str, sizes: list[int]) -> list[int]:
    if any(size < 1 for size in sizes):
        raise dnn.InvalidArgumentError(f"{name} must give sizes that are positive, not {sizes}")
    return sizes


def _pool_forward(
    x: Tensor, mode: str, size: Sequence[int], keeps_reserve: bool
) -> tuple[Tensor, Tensor]:
    y = empty_image([*x.shape[:2], *size], x)
    reserve = torch.empty_like(y, dtype=torch.int32) if keeps_reserve else None
    method = "adaptive_pool_training" if keeps_reserve else "adaptive_pool"
    return run(method, x, mode, size, out=(y, reserve))


def _pool_backward(
    x: Tensor, dy: Tensor, reserve: Tensor, mode: str, size: Sequence[int]
) -> Tensor:
    dx, kept = empty_image(x.shape, x), reserve if mode == "max" else None
    # As in other pooling, dy stands in for y, whose values do not matter.
    return run("adaptive_pool_backward", x, dy, dy, mode, size, reserve=kept, out=dx)


_pool = differentiable("adaptive_pool", _pool_forward, _pool_backward, "y reserve")


def _adaptive_pool(x: Tensor, mode: str, output_size: int | Sequence[int | None]) -> Tensor:
    axes = zip(per_axis("output_size", output_size, x), sizes_of(x)[2:], strict=True)
    size = _checked("output_size", [old if new is None else new for new, old in axes])
    y: Tensor = _pool(x, mode, size, mode == "max" and may_be_differentiated(x))[0]
    return y


@type_checked
def adaptive_avg_pool(x: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Like `torch.nn.functional.adaptive_avg_pool1d` to `3d`. The batch axis is required."""
    return _adaptive_pool(x, "average", output_size)


@type_checked
def adaptive_max_pool(x: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Like `torch.nn.functional.adaptive_max_pool1d` to `3d`. The batch axis is required."""
    return _adaptive_pool(x, "max", output_size)


def _resize_forward(x: Tensor, size: Sequence[int], mode: str, align_corners: bool) -> Tensor:
    y = empty_image([*x.shape[:2], *size], x)
    return run("resize", x, size, mode, align_corners=align_corners, out=y)


def _resize_backward(dy: Tensor, x_shape: Sequence[int], mode: str, align_corners: bool) -> Tensor:
    dx = empty_image(x_shape, dy)
    return run("resize_backward", dy, x_shape, mode, align_corners=align_corners, out=dx)


_resize = differentiable("resize", _resize_forward, _resize_backward)


def _scaled(x: Tensor, scale_factor: float | Sequence[float], may_round: bool) -> list[int]:
    sizes = []
    for old, factor in zip(sizes_of(x)[2:], per_axis("scale_factor", scale_factor, x), strict=True):
        if not 0 < factor < math.inf:
            raise dnn.InvalidArgumentError(f"scale_factor must be positive, not {scale_factor}")
        sizes.append(math.floor(old * factor))
        if not may_round and sizes[-1] != old * factor:
            raise dnn.UnsupportedError(
                f"scale_factor {scale_factor} gives no whole size for x {x.shape}, and positions "
                "follow from the sizes here; give size, or recompute_scale_factor=True"
            )
    return _checked("scale_factor", sizes)


@type_checked
def interpolate(
    x: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Like `torch.nn.functional.interpolate`, in the nearest, area and three linear modes.

    Raises:
        InvalidArgumentError: The settings do not fit each other, or the shape of `x`.
        UnsupportedError: `antialias` is set, or PyTorch's result would depend on a fraction of an
            element that `scale_factor` gives.
    """
    if antialias:
        raise dnn.UnsupportedError("interpolate has no antialias")
    if scale_factor is not None and size is None:
        may_round = bool(recompute_scale_factor or align_corners or mode == "area")
        sizes = _scaled(x, scale_factor, may_round)
    elif size is not None and scale_factor is None:
        sizes = _checked("size", per_axis("size", size, x))
    else:
        raise dnn.InvalidArgumentError("give either size or scale_factor")
    linear = _LINEAR_MODES[x.dim()]
    if mode not in ("nearest", "area", linear):
        raise dnn.InvalidArgumentError(
            f"mode must be nearest, area or {linear} for x {x.shape}, not {mode!r}"
        )
    if align_corners and mode != linear:
        raise dnn.InvalidArgumentError(f"align_corners needs the mode {linear}, not {mode}")
    if mode == "area":
        return adaptive_avg_pool(x, sizes)
    y: Tensor = _resize(x, sizes, "linear" if mode == linear else mode, bool(align_corners))
    return y


def _pairs(amounts: Sequence[int]) -> list[tuple[int, int]]:
    """PyTorch's flat list starts at the last axis."""
    return list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]


def _pad_forward(x: Tensor, amounts: Sequence[int], mode: str, value: float) -> Tensor:
    pairs = _pairs(amounts)
    sizes = [size + sum(pair) for size, pair in zip(x.shape[2:], pairs, strict=True)]
    return run("pad", x, pairs, mode=mode, value=value, out=empty_image([*x.shape[:2], *sizes], x))


def _pad_backward(dy: Tensor, x_shape: Sequence[int], amounts: Sequence[int], mode: str) -> Tensor:
    return run("pad_backward", dy, _pairs(amounts), mode=mode, out=empty_image(x_shape, dy))


_pad = differentiable("pad", _pad_forward, _pad_backward)


@type_checked
def pad(
    x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | bool | None = None
) -> Tensor:
    """Like `torch.nn.functional.pad`, over the last 1 to 3 axes. No amount may be negative."""
    axes = len(pad) // 2
    if len(pad) % 2 or not 1 <= axes <= x.dim():
        raise dnn.InvalidArgumentError(
            f"pad {pad} must hold pairs for the last axes of x {x.shape}"
        )
    if axes > 3 or min(pad) < 0:
        raise dnn.UnsupportedError(f"pad {pad} has more than three pairs, or a negative amount")
    leading = x.shape[:-axes]
    image = x if len(leading) == 2 else x.reshape(math.prod(leading), 1, *x.shape[-axes:])
    y: Tensor = _pad(image, pad, mode, 0.0 if value is None else value)
    return y if len(leading) == 2 else y.view(*leading, *y.shape[2:])
