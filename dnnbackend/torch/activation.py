"""Activations and softmax."""

import torch
from torch import Tensor

from dnnbackend.torch.bridge import run
from dnnbackend.torch.operators import differentiable
from dnnbackend.torch.tensors import autocast_to_wide, row_major_like


def _forward(x: Tensor, activation: str) -> Tensor:
    return run("activate", x, activation, out=torch.empty_like(x))


def _backward(x: Tensor, y: Tensor, dy: Tensor, activation: str) -> Tensor:
    return run("activate_backward", x, y, dy, activation, out=torch.empty_like(y))


_activate = differentiable("activate", _forward, _backward)
activate_backward = torch.ops.dnnbackend.activate_backward  # also for fused activations


def activate(x: Tensor, activation: str) -> Tensor:
    """Applies the `ActivationMode` of this name, such as "gelu". It has no second derivative."""
    y: Tensor = _activate(x, activation)
    return y


def _softmax_forward(x: Tensor, axis: int, log: bool) -> Tensor:
    return run("softmax", x, axis, log=log, out=row_major_like(x))


def _softmax_backward(y: Tensor, dy: Tensor, axis: int, log: bool) -> Tensor:
    return run("softmax_backward", y, dy, axis, log=log, out=row_major_like(y))


_softmax = differentiable("softmax", _softmax_forward, _softmax_backward)


def _normalised(x: Tensor, dim: int, dtype: torch.dtype | None, log: bool) -> Tensor:
    x = autocast_to_wide(x) if dtype is None else x.to(dtype)
    y: Tensor = _softmax(x, dim, log) if x.dim() else _softmax(x[None], dim, log)[0]
    return y


def softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Like `torch.softmax`. It has no second derivative."""
    return _normalised(x, dim, dtype, log=False)


def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Like `torch.log_softmax`. It has no second derivative."""
    return _normalised(x, dim, dtype, log=True)
