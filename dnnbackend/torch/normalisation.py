"""Batch norm and local response normalisation."""

from typing import Any, cast

import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.torch.bridge import no_second_derivative, run
from dnnbackend.torch.operators import Eager, Operator, differentiable, graph_node
from dnnbackend.torch.tensors import empty_image, is_eager, wide_dtype


def _empty_forward(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    side_input: Tensor | None,
    training: bool,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    rows = 0 if not training else 2 if mean is None or variance is None else 4
    return empty_image(x.shape, x), scale.new_empty((rows, *scale.shape))


def _run_forward(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    side_input: Tensor | None,
    training: bool,
    factor: float,
    epsilon: float,
    activation: str | None,
) -> tuple[Tensor, Tensor]:
    """Returns `y`, and in training the saved mean and inverse std and any new running statistics.

    The running statistics are results because an operator that mutates its inputs has no gradient.
    """
    y, statistics = _empty_forward(x, scale, offset, mean, variance, side_input, training)
    if training and mean is not None and variance is not None:
        mean, variance = torch.stack((mean, variance), out=statistics[2:])
    norm = dnn.BatchNorm(scale, offset, mean, variance, epsilon)
    fused = {"side_input": side_input, "activation": activation}
    if training:
        run("batch_norm_training", x, norm, factor=factor, **fused, out=(y, *statistics[:2]))
    else:
        run("batch_norm_inference", x, norm, **fused, out=y)
    return y, statistics


def _empty_backward(
    x: Tensor, dy: Tensor, scale: Tensor, side_input: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Four tensors even without a side input: PyTorch cannot batch an operator returning a list."""
    dx, dscale = empty_image(x.shape, x), scale.new_empty(scale.shape)
    dside = x.new_empty(0) if side_input is None else torch.empty_like(dx)
    return dx, dscale, torch.empty_like(dscale), dside


def _run_backward(
    x: Tensor,
    dy: Tensor,
    scale: Tensor,
    side_input: Tensor | None,
    offset: Tensor,
    mean: Tensor,
    spread: Tensor,
    training: bool,
    epsilon: float,
    activation: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`mean` and `spread`: saved mean and inverse std in training, else the running statistics."""
    gradients = _empty_backward(x, dy, scale, side_input)
    written = gradients[:3] if side_input is None else gradients
    fused = {"side_input": side_input, "activation": activation}
    if training:
        norm = dnn.BatchNorm(scale, offset, epsilon=epsilon)
        run("batch_norm_backward", x, dy, norm, mean, spread, **fused, out=written)
    else:
        norm = dnn.BatchNorm(scale, offset, mean, spread, epsilon)
        run("batch_norm_backward", x, dy, norm, frozen=True, **fused, out=written)
    return gradients


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    x, scale, offset, mean, variance, side_input, training, _, epsilon, activation = inputs
    ctx.settings = training, epsilon, activation
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or a kernel would fill the statistics' gradient with zeros
    # A copy, since a training call may update the running statistics before the backward pass.
    used = output[1] if training else torch.stack((mean, variance))
    ctx.save_for_backward(x, scale, side_input, offset, used)


def _gradients(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    x, scale, side_input, offset, *used = ctx.saved_tensors
    mean, spread = used if len(used) == 2 else used[0][:2]  # apart, or stacked
    operands = x, dy, scale, side_input, offset, mean, spread
    dx, dscale, doffset, dside = _backward(*operands, *ctx.settings)
    dside = None if side_input is None else dside
    return dx, dscale, doffset, None, None, dside, None, None, None, None


_forward = Operator("batch_norm", _run_forward, _empty_forward)
_backward = Operator("batch_norm_backward", _run_backward, _empty_backward)
_forward.register_autograd(_gradients, _save)
_backward.register_autograd(no_second_derivative("batch norm"))


def _run_in_place(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    side_input: Tensor | None,
    _training: bool,
    factor: float,
    epsilon: float,
    activation: str | None,
) -> tuple[Tensor, ...]:
    """`_forward` for eager training. It is no operator, so it may update the running statistics."""
    norm = dnn.BatchNorm(scale, offset, mean, variance, epsilon)
    out = (
        empty_image(x.shape, x),
        *[x.new_empty(scale.shape, dtype=wide_dtype(x)) for _ in range(2)],
    )
    fused = {"side_input": side_input, "activation": activation}
    return run("batch_norm_training", x, norm, factor=factor, **fused, out=out)


def _save_in_place(ctx: Any, inputs: Any, y: Tensor, mean: Tensor, inv_std: Tensor) -> None:
    x, scale, offset, _, _, side_input, training, _, epsilon, activation = inputs
    ctx.settings = training, epsilon, activation
    ctx.save_for_backward(x, scale, side_input, offset, mean, inv_std)


_train_in_place = Eager(_run_in_place, _run_in_place)
_training_node = graph_node("batch_norm", _gradients, _save_in_place)


def _as_type(dtype: torch.dtype, tensor: Tensor | None) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _need_no_casts(x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether a 16-bit model's parameters can stay as they are. Each cast would be a launch."""
    dtype = x.dtype
    for each in parameters:
        if each is None or each.dtype != dtype:
            return False
    return is_eager()


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    side_input: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Computes `activation(torch.nn.functional.batch_norm(...) + side_input)` in one call.

    It has no second derivative.

    Args:
        x: The input, `(N, C, *spatial)`.
        running_mean: `(C,)`. In training it is updated in place, and may be None.
        running_var: The running variance, likewise.
        weight: The scale, `(C,)`. None means ones.
        bias: The offset, `(C,)`. None means zeros.
        training: Whether to normalise by the batch's statistics instead of the running ones.
        momentum: The batch's weight in the updated running statistics, from 0 to 1.
        eps: Added to the variance before its square root is taken.
        side_input: Added before the activation. It has the shape of `x`.
        activation: The name of an `ActivationMode`, such as "relu".

    Returns:
        The result, with the shape and type of `x`.

    Raises:
        InvalidArgumentError: The shapes, types, devices or settings do not fit together.
        UnsupportedError: The backend cannot run this problem.
    """
    given: tuple[Any, ...] = weight, bias, running_mean, running_var
    if not _need_no_casts(x, *given):
        dtype = wide_dtype(x)
        scale = x.new_ones(x.shape[1:2], dtype=dtype) if weight is None else _as_type(dtype, weight)
        offset = torch.zeros_like(scale) if bias is None else _as_type(dtype, bias)
        given = scale, offset, _as_type(dtype, running_mean), _as_type(dtype, running_var)
    rest = side_input, training, momentum, eps, activation
    if training and is_eager() and (results := _train_in_place((x, *given, *rest))):
        for running, updated in (running_mean, given[2]), (running_var, given[3]):
            if running is updated is not None:
                torch.autograd.graph.increment_version(updated)
            elif running is not None:
                running.copy_(updated)
        return cast(Tensor, _training_node(x, *given, *rest, results))
    if training:  # the operator returns all its statistics in one tensor, which must be wide
        given = tuple(_as_type(wide_dtype(x), each) for each in given)
    y, statistics = _forward(x, *given, *rest)
    if training and running_mean is not None and running_var is not None:
        running_mean.copy_(statistics[2])
        running_var.copy_(statistics[3])
    return cast(Tensor, y)


def _lrn_forward(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    return run("lrn", x, dnn.LrnDescriptor(size, alpha, beta, k), out=empty_image(x.shape, x))


def _lrn_backward(x: Tensor, dy: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    y = _lrn_forward(x, size, alpha, beta, k)  # not saved, as an in-place activation may follow
    descriptor = dnn.LrnDescriptor(size, alpha, beta, k)
    return run("lrn_backward", x, y, dy, descriptor, out=torch.empty_like(y))


_lrn = differentiable("lrn", _lrn_forward, _lrn_backward)


def lrn(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Normalises across channels, like `torch.nn.functional.local_response_norm`.

    It computes `x / (k + alpha / size * sum of squares) ** beta`, and has no second derivative.

    Args:
        x: The input, `(N, C, *spatial)`.
        size: The number of channels in a window. An even window reaches one channel further
            forward, whereas PyTorch's reaches one further backward.
        alpha: The scale of the sum of squares.
        beta: The exponent.
        k: The constant term.

    Returns:
        The result, with the shape and type of `x`.

    Raises:
        InvalidArgumentError: A setting, or the shape or type of `x`, is invalid.
        UnsupportedError: The backend cannot run this problem.
    """
    y: Tensor = _lrn(x, size, alpha, beta, k)
    return y
