"""Cross-entropy against class labels."""

import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.torch.bridge import run
from dnnbackend.torch.operators import differentiable
from dnnbackend.torch.signatures import type_checked
from dnnbackend.torch.tensors import check_reduction, empty_image, wide_dtype


def _forward(logits: Tensor, labels: Tensor, ignore: int, smoothing: float) -> Tensor:
    loss = logits.new_empty(labels.shape, dtype=wide_dtype(logits))
    # The gradient is dropped: in 16 bits, it would be rounded before a loss scale could apply.
    results = loss, empty_image(logits.shape, logits)
    run("cross_entropy", logits, labels, ignore=ignore, smoothing=smoothing, out=results)
    return loss


def _backward(logits: Tensor, labels: Tensor, dy: Tensor, ignore: int, smoothing: float) -> Tensor:
    settings = {"ignore": ignore, "smoothing": smoothing}
    gradient = empty_image(logits.shape, logits)
    return run("cross_entropy_backward", logits, labels, dy, **settings, out=gradient)


_cross_entropy = differentiable("cross_entropy", _forward, _backward)


@type_checked
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Like `torch.nn.functional.cross_entropy`. It has no second derivative.

    Returns:
        The loss in float32, or float64 for float64 logits. A label out of range gives NaN.

    Raises:
        InvalidArgumentError: The shapes, types, devices or settings do not fit together.
        UnsupportedError: `target` holds probabilities, or `weight` comes with `label_smoothing`.
    """
    check_reduction(reduction)
    if target.is_floating_point():
        raise dnn.UnsupportedError("target must hold class labels, not probabilities")
    if weight is not None and label_smoothing:
        raise dnn.UnsupportedError("weight cannot be combined with label_smoothing")
    batch = (logits[None], target.flatten()) if logits.dim() == 1 else (logits, target)
    loss: Tensor = _cross_entropy(*batch, ignore_index, label_smoothing).view(target.shape)
    shares = target != ignore_index
    if weight is not None:
        if weight.shape != batch[0].shape[1:2]:
            raise dnn.InvalidArgumentError(
                f"weight {weight.shape} must have one entry for each class of logits {logits.shape}"
            )
        chosen = weight.to(loss.dtype).take(target.long().clamp(0, len(weight) - 1))
        shares = torch.where(shares, chosen, 0)
        loss = loss * shares
    if reduction == "mean":
        return loss.sum() / shares.sum()
    return loss.sum() if reduction == "sum" else loss
