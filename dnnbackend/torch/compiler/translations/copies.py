"""Copies, fills and concatenation."""

from collections.abc import Sequence

from dnnbackend import Tensor
from dnnbackend.torch.compiler.translations.table import batched, translates
from dnnbackend.torch.compiler.writer import Writer, require


@translates("clone _to_copy to")
def _clone(ops: Writer, y: Tensor, x: Tensor, *_: object, **__: object) -> None:
    ops.copy(x, y)


@translates("copy")
def _copy(ops: Writer, y: Tensor, _: Tensor, source: Tensor, is_async: bool = False) -> None:
    ops.copy(source, y)


@translates("full")
def _full(ops: Writer, y: Tensor, shape: object, value: float, **_: object) -> None:
    _fill(ops, y, y, value)


@translates("fill zero")
def _fill(ops: Writer, y: Tensor, _: Tensor, value: Tensor | float = 0) -> None:
    require(not isinstance(value, complex), "it has a complex number")
    ops.copy(ops.full((), float(value), y.dtype) if isinstance(value, int | float) else value, y)


@translates("flip")
def _flip(ops: Writer, y: Tensor, x: Tensor, axes: Sequence[int]) -> None:
    steps = (-1 if axis in axes or axis - x.ndim in axes else 1 for axis in range(x.ndim))
    ops.copy(x[tuple(slice(None, None, step) for step in steps)], y)


@translates("repeat")
def _repeat(ops: Writer, y: Tensor, x: Tensor, counts: Sequence[int]) -> None:
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    pairs = [(count, size) for count, size in zip(counts, sizes, strict=True)]
    axes = [axis for count, size in pairs for axis in ((count, 1), (size, size)) if axis[0] > 1]
    ops.copy(x.reshape([old for _, old in axes]), y.reshape([new for new, _ in axes]))


@translates("cat")
def _concatenate(ops: Writer, y: Tensor, parts: Sequence[Tensor], axis: int = 0) -> None:
    ops.concatenate([ops.cast(part, y.dtype) for part in parts if part.size], axis, out=y)


@translates("stack")
def _stack(ops: Writer, y: Tensor, parts: Sequence[Tensor], axis: int = 0) -> None:
    index = *[slice(None)] * (axis % y.ndim), None
    _concatenate(ops, y, [part[index] for part in parts], axis)


@translates("roll")
def _roll(
    ops: Writer, y: Tensor, x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()
) -> None:
    require(axes, "it flattens its input")
    for at, (shift, axis) in enumerate(zip(shifts, axes, strict=True), 1):
        before, cut = [slice(None)] * (axis % x.ndim), -shift % x.shape[axis]
        parts = x[*before, cut:], x[*before, :cut]
        _concatenate(ops, x := y if at == len(axes) else ops.like(y), parts, axis)


@translates("pixel_shuffle")
def _pixel_shuffle(ops: Writer, y: Tensor, x: Tensor, factor: int) -> None:
    x, y = batched(2, x, y)
    batch, _, height, width = x.shape
    blocks = x.reshape((batch, -1, factor, factor, height, width)).permute((0, 1, 4, 2, 5, 3))
    ops.copy(blocks, y.reshape(blocks.shape))


@translates("pixel_unshuffle")
def _pixel_unshuffle(ops: Writer, y: Tensor, x: Tensor, factor: int) -> None:
    x, y = batched(2, x, y)
    batch, _, height, width = y.shape
    blocks = x.reshape((batch, -1, height, factor, width, factor)).permute((0, 1, 3, 5, 2, 4))
    ops.copy(blocks, y.reshape(blocks.shape))
