"""The norms that take their statistics within one sample. None has a second derivative."""

from collections.abc import Sequence

import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.torch.bridge import run
from dnnbackend.torch.normalisation import batch_norm
from dnnbackend.torch.operators import differentiable
from dnnbackend.torch.signatures import type_checked
from dnnbackend.torch.tensors import (
    empty_image,
    may_be_differentiated,
    row_major_like,
    sizes_of,
    wide_dtype,
)

_Three = tuple[Tensor, Tensor, Tensor]


def _statistic(x: Tensor, shape: Sequence[int], is_kept: bool) -> Tensor | None:
    return x.new_empty(shape, dtype=wide_dtype(x)) if is_kept else None


def _gradients_of(*parameters: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else row_major_like(each) for each in parameters]


def _layer_forward(
    x: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    axis: int,
    epsilon: float,
    rms: bool,
    training: bool,
) -> _Three:
    method, rows = "layer_norm_training" if training else "layer_norm", x.shape[:axis]
    out = (
        row_major_like(x),
        _statistic(x, rows, training and not rms),
        _statistic(x, rows, training),
    )
    return run(method, x, scale, offset, axis=axis, epsilon=epsilon, rms=rms, out=out)


def _layer_backward(
    x: Tensor,
    dy: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    axis: int,
    epsilon: float,
    rms: bool,
) -> _Three:
    operands = x, dy, scale, offset, None if rms else mean, inv_std
    out = row_major_like(x), *_gradients_of(scale, offset)
    return run("layer_norm_backward", *operands, axis=axis, epsilon=epsilon, rms=rms, out=out)


_layer_norm = differentiable("layer_norm", _layer_forward, _layer_backward, "y mean inv_std")


def _over_last_axes(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
) -> Tensor:
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise dnn.InvalidArgumentError(
            f"normalized_shape must list the last sizes of x {x.shape}, and is {shape}"
        )
    training = may_be_differentiated(x, weight, bias)
    y: Tensor = _layer_norm(x, weight, bias, -len(shape), eps, rms, training)[0]
    return y


@type_checked
def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Like `torch.nn.functional.layer_norm`. For 16-bit data the parameters may be float32."""
    return _over_last_axes(x, normalized_shape, weight, bias, eps, rms=False)


@type_checked
def rms_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Like `torch.nn.functional.rms_norm`. `eps` defaults to float32's epsilon, or float64's."""
    eps = torch.finfo(wide_dtype(x)).eps if eps is None else eps
    return _over_last_axes(x, normalized_shape, weight, None, eps, rms=True)


def _group_forward(
    x: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    groups: int,
    epsilon: float,
    activation: str | None,
    training: bool,
) -> _Three:
    method, rows = "group_norm_training" if training else "group_norm", [*x.shape[:1], groups]
    out = empty_image(x.shape, x), _statistic(x, rows, training), _statistic(x, rows, training)
    return run(method, x, groups, scale, offset, epsilon=epsilon, activation=activation, out=out)


def _group_backward(
    x: Tensor,
    dy: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    groups: int,
    epsilon: float,
    activation: str | None,
) -> _Three:
    operands = x, dy, groups, scale, offset, mean, inv_std
    out = empty_image(x.shape, x), *_gradients_of(scale, offset)
    return run("group_norm_backward", *operands, epsilon=epsilon, activation=activation, out=out)


_group_norm = differentiable("group_norm", _group_forward, _group_backward, "y mean inv_std")


@type_checked
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """Computes `activation(torch.nn.functional.group_norm(...))` in one call.

    `activation` names an `ActivationMode`. For 16-bit data the parameters may be float32.
    """
    if x.dim() < 2 or not 1 <= num_groups <= x.shape[1]:
        raise dnn.InvalidArgumentError(f"x {x.shape} has no channels for {num_groups} groups")
    training = may_be_differentiated(x, weight, bias)
    y: Tensor = _group_norm(x, weight, bias, num_groups, eps, activation, training)[0]
    return y


@type_checked
def instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """Computes `activation(torch.nn.functional.instance_norm(...))` in one call.

    Raises:
        InvalidArgumentError: The shapes, types, devices or settings do not fit together.
        UnsupportedError: The call would update running statistics.
    """
    if x.dim() < 3:
        raise dnn.InvalidArgumentError(f"x must be (N, C, *spatial), not {x.shape}")
    if not use_input_stats:
        arguments = running_mean, running_var, weight, bias, False, momentum, eps
        return batch_norm(x, *arguments, activation=activation)
    if running_mean is not None or running_var is not None:
        raise dnn.UnsupportedError("instance_norm cannot update running_mean and running_var")
    return group_norm(x, sizes_of(x)[1], weight, bias, eps, activation=activation)
