"""Batch norm and local response normalisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.torch.bridge import Bridge, no_second_derivative, run
from dnnbackend.torch.operators import differentiable
from dnnbackend.torch.tensors import empty_image, is_eager, may_be_differentiated, wide_dtype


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


def _normalise(y: Tensor, saved: Tensor, x: Tensor, *arguments: Any) -> None:
    """Takes `_forward`'s arguments, and updates the running statistics in place."""
    *parameters, side_input, training, factor, epsilon, activation = arguments
    bridge = Bridge(x)
    scale, offset, mean, variance = map(bridge.wrap, parameters)
    norm = dnn.BatchNorm(scale, offset, mean, variance, epsilon)
    fused = {"side_input": bridge.wrap(side_input), "activation": activation}
    if training:
        into = bridge.into(y, saved[0], saved[1])
        bridge.support.batch_norm_training(bridge.wrap(x), norm, factor=factor, **fused, **into)
    else:
        bridge.support.batch_norm_inference(bridge.wrap(x), norm, **fused, **bridge.into(y))


@torch.library.custom_op("dnnbackend::batch_norm", mutates_args=())
def _forward(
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
    settings = training, factor, epsilon, activation
    _normalise(y, statistics, x, scale, offset, mean, variance, side_input, *settings)
    return y, statistics


def _empty_backward(
    x: Tensor, dy: Tensor, scale: Tensor, side_input: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Four tensors even without a side input: PyTorch cannot batch an operator returning a list."""
    dx, dscale = empty_image(x.shape, x), scale.new_empty(scale.shape)
    dside = x.new_empty(0) if side_input is None else torch.empty_like(dx)
    return dx, dscale, torch.empty_like(dscale), dside


@torch.library.custom_op("dnnbackend::batch_norm_backward", mutates_args=())
def _backward(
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
    bridge = Bridge(x)
    gradients = _empty_backward(x, dy, scale, side_input)
    written = gradients[:3] if side_input is None else gradients
    into = bridge.into(*written)
    options = {"side_input": bridge.wrap(side_input), "activation": activation, **into}
    if training:
        norm = dnn.BatchNorm(bridge.wrap(scale), bridge.wrap(offset), epsilon=epsilon)
        bridge.support.batch_norm_backward(
            bridge.wrap(x), bridge.wrap(dy), norm, bridge.wrap(mean), bridge.wrap(spread), **options
        )
    else:
        norm = dnn.BatchNorm(
            bridge.wrap(scale), bridge.wrap(offset), bridge.wrap(mean), bridge.wrap(spread), epsilon
        )
        bridge.support.batch_norm_backward(
            bridge.wrap(x), bridge.wrap(dy), norm, frozen=True, **options
        )
    return gradients


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    x, scale, offset, mean, variance, side_input, training, _, epsilon, activation = inputs
    ctx.settings = training, epsilon, activation
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or a kernel would fill the statistics' gradient with zeros
    # A copy, since a training call may update the running statistics before the backward pass.
    used = output[1] if training else torch.stack((mean, variance))
    ctx.save_for_backward(x, scale, side_input, offset, used)


def _gradients(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    x, scale, side_input, offset, used = ctx.saved_tensors
    mean, spread = used[:2]
    operands = x, dy, scale, side_input, offset, mean, spread
    dx, dscale, doffset, dside = _backward(*operands, *ctx.settings)
    dside = None if side_input is None else dside
    return dx, dscale, doffset, None, None, dside, None, None, None, None


_forward.register_fake(_empty_forward)
_backward.register_fake(_empty_backward)
_forward.register_autograd(_gradients, setup_context=_save)
_backward.register_autograd(no_second_derivative("batch norm"))


class _TrainInPlace(torch.autograd.Function):
    """`_forward` for eager training. It spares three copies of the running statistics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        y, saved = empty_image(x.shape, x), scale.new_empty((2, *scale.shape))
        _normalise(y, saved, x, scale, *others)
        _save(ctx, (x, scale, *others), (y, saved))
        return y, saved

    backward = staticmethod(_gradients)


def _cast_together(dtype: torch.dtype, *parameters: Any) -> Sequence[Tensor | None]:
    """Casts a 16-bit model's parameters in two launches, if they are alike and need it."""
    first = parameters[0]
    if any(each is None for each in parameters) or first.dtype == dtype:
        return parameters
    kind = first.shape, first.dtype, first.device
    if any((each.shape, each.dtype, each.device) != kind for each in parameters):
        return parameters
    return torch.stack(parameters).to(dtype).unbind()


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
    dtype = wide_dtype(x)
    if not (training or may_be_differentiated(x, weight, bias, side_input)):
        weight, bias, running_mean, running_var = _cast_together(
            dtype, weight, bias, running_mean, running_var
        )
    scale = x.new_ones(x.shape[1:2], dtype=dtype) if weight is None else weight.to(dtype)
    offset = torch.zeros_like(scale) if bias is None else bias.to(dtype)
    running = [None if each is None else each.to(dtype) for each in (running_mean, running_var)]
    operands = x, scale, offset, *running, side_input
    arguments = *operands, training, momentum, eps, activation
    y: Tensor
    if not training or running_mean is None or running_var is None:
        y, _ = _forward(*arguments)
    elif is_eager(*operands) and running_mean.dtype == running_var.dtype == dtype:
        y, _ = _TrainInPlace.apply(*arguments)  # type: ignore[no-untyped-call]
        torch.autograd.graph.increment_version((running_mean, running_var))
    else:
        y, statistics = _forward(*arguments)
        running_mean.copy_(statistics[2])
        running_var.copy_(statistics[3])
    return y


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
