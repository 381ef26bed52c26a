"""Pooling, resizing and padding."""

from collections.abc import Sequence
from typing import Any

import dnnbackend as dnn
from dnnbackend import Tensor
from dnnbackend.torch.compiler.translations.table import batched, per_axis, translates
from dnnbackend.torch.compiler.writer import Writer, require


@translates("max_pool2d_with_indices", 2)
@translates("max_pool3d_with_indices", 3)
def _max_pool(
    axes: int,
    ops: Writer,
    y: Tensor,
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
    mode: str = "max",
) -> None:
    windows, strides, pads, dilations = (
        per_axis(each, axes) for each in (window, stride or window, padding, dilation)
    )
    x, y = batched(axes, x, y)
    pooling = dnn.PoolingDescriptor(mode, windows, strides, pads, ceil_mode, dilation=dilations)
    ops.pool(x, pooling, out=y)


@translates("avg_pool2d", 2)
@translates("avg_pool3d", 3)
def _average_pool(
    axes: int,
    ops: Writer,
    y: Tensor,
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> None:
    require(divisor is None, "it has divisor_override")
    mode = "average_inclusive" if counts_padding and any(padding) else "average"
    _max_pool(axes, ops, y, x, window, stride, padding, (1,), ceil_mode, mode)


@translates("_adaptive_avg_pool2d _adaptive_avg_pool3d", "average")
@translates("adaptive_max_pool2d adaptive_max_pool3d", "max")
def _adaptive_pool(mode: str, ops: Writer, y: Tensor, x: Tensor, size: Sequence[int]) -> None:
    x, y = batched(len(size), x, y)
    ops.adaptive_pool(x, mode, size, out=y)


@translates("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", "linear")
def _resize(
    mode: str,
    ops: Writer,
    y: Tensor,
    x: Tensor,
    size: Sequence[int],
    align_corners: bool,
    *factors: float | None,
) -> None:
    axes = zip(x.shape[2:], size, factors, strict=False)
    is_exact = align_corners or all(not factor or old * factor == new for old, new, factor in axes)
    require(is_exact, "its scale_factor gives no whole size")
    ops.resize(x, size, mode, align_corners=align_corners, out=y)


@translates("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
def _nearest(ops: Writer, y: Tensor, x: Tensor, size: Sequence[int], *factors: Any) -> None:
    _resize("nearest", ops, y, x, size, False, *factors)


@translates("constant_pad_nd", "constant")
@translates("reflection_pad1d reflection_pad2d reflection_pad3d", "reflect")
@translates("replication_pad1d replication_pad2d replication_pad3d", "replicate")
def _pad(
    mode: str, ops: Writer, y: Tensor, x: Tensor, amounts: Sequence[int], value: float = 0
) -> None:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    if min(amounts, default=0) < 0:
        require(mode == "constant", "it crops")
        ends = zip(pairs, x.shape, strict=True)
        x = x[tuple(slice(max(-before, 0), size + min(after, 0)) for (before, after), size in ends)]
        pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    # Only the axes after the first two are spatial, so those without a border go first.
    order = sorted(range(x.ndim), key=lambda axis: any(pairs[axis]))
    if not (bordered := sum(map(any, pairs))):
        ops.copy(x, y)
        return
    if x.ndim < 3 or any(pairs[0] + pairs[1]):
        new_axes = max(2 - (x.ndim - bordered), 0)
        x, y = (each.permute(order)[(None,) * new_axes] for each in (x, y))
        pairs = [(0, 0)] * new_axes + [pairs[axis] for axis in order]
    ops.pad(x, pairs[2:], mode=mode, value=value, out=y)
