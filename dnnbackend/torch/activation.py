"""Activations and softmax."""

from typing import Any

import torch
from torch import Tensor

from dnnbackend.torch.bridge import no_second_derivative, run
from dnnbackend.torch.operators import Operator, differentiable
from dnnbackend.torch.signatures import type_checked
from dnnbackend.torch.tensors import autocast_to_wide, row_major_like

# Runners do not read `y` for these modes, so `x` stands in for it. For the others they may.
_SLOPE_FROM_INPUT_ALONE = frozenset(
    {"gelu", "gelu_tanh", "silu", "hard_sigmoid", "hard_swish", "mish", "exp", "log", "sqrt"}
)


def _forward(x: Tensor, activation: str) -> Tensor:
    return run("activate", x, activation, out=torch.empty_like(x))


def _backward(x: Tensor, y: Tensor | None, dy: Tensor, activation: str) -> Tensor:
    if y is None:
        y = x if activation in _SLOPE_FROM_INPUT_ALONE else _forward(x, activation)
    return run("activate_backward", x, y, dy, activation, out=torch.empty_like(y))


def result_to_save(y: Tensor, activation: str | None) -> Tensor | None:
    """The `y` for `activate_backward`. Where PyTorch saves none, it may be changed in place."""
    return y if activation in ("relu", "sigmoid", "tanh") else None


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, ctx.activation = inputs
    x = output if ctx.activation == "relu" else x  # as in PyTorch, x may then be changed in place
    ctx.save_for_backward(x, result_to_save(output, ctx.activation))


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
    return activate_backward(*ctx.saved_tensors, dy, ctx.activation), None


_activate = Operator("activate", _forward)
_activate.register_autograd(_gradients, _save)
activate_backward = Operator("activate_backward", _backward)  # also for fused activations
activate_backward.register_autograd(no_second_derivative("activate"))


@type_checked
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


@type_checked
def softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Like `torch.softmax`. It has no second derivative."""
    return _normalised(x, dim, dtype, log=False)


@type_checked
def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Like `torch.log_softmax`. It has no second derivative."""
    return _normalised(x, dim, dtype, log=True)
