"""Reductions, and the norms of vectors."""

from collections.abc import Sequence

from dnnbackend import Tensor
from dnnbackend.torch.compiler.translations.arithmetic import binary
from dnnbackend.torch.compiler.translations.table import translates, wide
from dnnbackend.torch.compiler.writer import Writer, require


@translates("mean", "mean")
@translates("sum", "sum")
@translates("amax", "max")
@translates("amin", "min")
def _reduce(
    operation: str,
    ops: Writer,
    y: Tensor,
    x: Tensor,
    axes: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: object = None,
) -> None:
    ops.reduce(operation, ops.cast(x, y.dtype), axes or None, keepdims=keepdim, out=y)


def _sum_of_squares(ops: Writer, x: Tensor, axes: Sequence[int] | None) -> Tensor:
    """It keeps the axes, and is wide."""
    x, summed = ops.cast(x, wide(x)), {axis % x.ndim for axis in axes or range(x.ndim)}
    shape = [1 if axis in summed else size for axis, size in enumerate(x.shape)]
    squares = ops.elementwise("multiply", x, x, out=ops.like(x))
    total = ops.empty(x.spec.like(shape))
    return ops.reduce("sum", squares, sorted(summed), keepdims=True, out=total)


@translates("linalg_vector_norm")
def _length(
    ops: Writer,
    y: Tensor,
    x: Tensor,
    order: float = 2,
    axes: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: object = None,
) -> None:
    require(
        order == 2 and x.ndim and y.dtype.itemsize <= max(x.dtype.itemsize, 4),
        "it is no plain Euclidean norm",
    )
    total = _sum_of_squares(ops, x, axes).reshape(y.shape)
    with ops.computed_as(total.dtype, y) as result:
        ops.activate(total, "sqrt", out=result)


@translates("var", False)
@translates("std", True)
def _variance(
    takes_root: bool,
    ops: Writer,
    y: Tensor,
    x: Tensor,
    axes: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> None:
    count = x.size // y.size - (1 if correction is None else correction)
    require(count > 0 and x.ndim, "it has too few values")
    x, summed = ops.cast(x, wide(x)), {axis % x.ndim for axis in axes or range(x.ndim)}
    shape = [1 if axis in summed else size for axis, size in enumerate(x.shape)]
    mean = ops.reduce("mean", x, sorted(summed), keepdims=True, out=ops.empty(x.spec.like(shape)))
    centred = ops.elementwise("subtract", x, mean, out=ops.like(x))
    total = _sum_of_squares(ops, centred, axes).reshape(y.shape)
    with ops.computed_as(total.dtype, y) as result:
        ops.elementwise("divide", total, count, out=result)
        if takes_root:
            ops.activate(result, "sqrt", out=result)


@translates("_weight_norm_interface")
def _weight_norm(ops: Writer, y: Tensor, v: Tensor, length: Tensor, axis: int = 0) -> None:
    require(v.ndim > 1, "its weight is a vector")
    total = _sum_of_squares(ops, v, [each for each in range(v.ndim) if each != axis])
    norm = ops.activate(total, "sqrt", out=ops.like(total))
    binary("divide", ops, gain := ops.like(total), length, norm)
    binary("multiply", ops, y, v, gain)
