"""Reductions. A sum or mean has derivatives of any order, and a maximum or minimum one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dnnbackend.torch.bridge import run
from dnnbackend.torch.operators import Operator, differentiable
from dnnbackend.torch.signatures import type_checked
from dnnbackend.torch.tensors import autocast_to_wide

_Dims = int | Sequence[int] | None


def _result_shape(shape: Sequence[int], axes: Sequence[int], keepdims: bool) -> list[int]:
    is_reduced = [at in axes or at - len(shape) in axes for at in range(len(shape))]
    pairs = zip(shape, is_reduced, strict=True)
    return [1 if reduced else size for size, reduced in pairs if keepdims or not reduced]


def _forward(x: Tensor, operation: str, axes: Sequence[int], keepdims: bool) -> Tensor:
    y = x.new_empty(_result_shape(x.shape, axes, keepdims))
    return run("reduce", operation, x, axes, keepdims=keepdims, out=y)


def _backward(
    x: Tensor, y: Tensor, dy: Tensor, operation: str, axes: Sequence[int], keepdims: bool
) -> Tensor:
    dx = torch.empty_like(x)
    return run("reduce_backward", operation, x, y, dy, axes, keepdims=keepdims, out=dx)


def _save_shape(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, ctx.operation, ctx.axes, _ = inputs
    ctx.shape = x.shape


def _spread(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient of a sum is a view, and needs neither `x` nor `y`."""
    if ctx.operation == "mean":
        dy = dy / math.prod(ctx.shape[axis] for axis in ctx.axes)
    return dy.reshape(_result_shape(ctx.shape, ctx.axes, True)).expand(ctx.shape), None, None, None


_extreme = differentiable("extreme", _forward, _backward)
total = Operator("total", _forward)
total.register_autograd(_spread, _save_shape)


def _reduce(operation: str, x: Tensor, dim: _Dims, keepdim: bool) -> Tensor:
    axes = [] if dim is None else list(dim) if isinstance(dim, Sequence) else [dim]
    # In PyTorch, no axes means all, and a scalar may be reduced as if it had one.
    if not axes or (x.dim() == 0 and axes in ([0], [-1])):
        axes = list(range(x.dim()))
    y: Tensor = (_extreme if operation in ("max", "min") else total)(x, operation, axes, keepdim)
    return y


@type_checked
def sum(
    x: Tensor, dim: _Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """Like `torch.sum`, for floats."""
    return _reduce("sum", autocast_to_wide(x) if dtype is None else x.to(dtype), dim, keepdim)


@type_checked
def mean(
    x: Tensor, dim: _Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """Like `torch.mean`."""
    return _reduce("mean", x if dtype is None else x.to(dtype), dim, keepdim)


@type_checked
def amax(x: Tensor, dim: _Dims = (), keepdim: bool = False) -> Tensor:
    """Like `torch.amax`, for floats. Elements that tie share the gradient."""
    return _reduce("max", x, dim, keepdim)


@type_checked
def amin(x: Tensor, dim: _Dims = (), keepdim: bool = False) -> Tensor:
    """Like `torch.amin`, for floats. Elements that tie share the gradient."""
    return _reduce("min", x, dim, keepdim)
