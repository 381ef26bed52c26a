"""Connectionist temporal classification."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dnnbackend.torch.bridge import no_second_derivative, run
from dnnbackend.torch.operators import Operator
from dnnbackend.torch.tensors import check_reduction, wide_dtype


def _empty(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    loss = logits.new_empty(logits.shape[1:2], dtype=wide_dtype(logits))
    return loss, logits.new_empty(logits.shape)


def _run_forward(
    logits: Tensor,
    labels: Tensor,
    label_lengths: Tensor,
    input_lengths: Tensor,
    blank: int,
    zero_infeasible: bool,
) -> tuple[Tensor, Tensor]:
    on_host = [each.cpu().numpy() for each in (labels, label_lengths, input_lengths)]
    results = _empty(logits)
    run("ctc_loss", logits, *on_host, blank=blank, zero_infeasible=zero_infeasible, out=results)
    return results


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    # Leave the gradient output differentiable, so that a second derivative raises an error
    # instead of treating it as a constant.
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _gradients(
    ctx: Any, dloss: Tensor | None, dgradient: Tensor | None
) -> tuple[Tensor | None, ...]:
    if dgradient is not None:
        no_second_derivative("ctc_loss")()
    if dloss is None:
        return (None,) * 6
    [gradient] = ctx.saved_tensors
    return (gradient * dloss[:, None]).to(gradient.dtype), None, None, None, None, None


_forward = Operator("ctc_loss", _run_forward, _empty)
_forward.register_autograd(_gradients, _save)


def ctc_loss(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Computes the CTC loss, like `torch.nn.functional.ctc_loss`. It has no second derivative.

    Targets and lengths are read on the host, so keeping them there avoids waiting for the GPU.

    Args:
        logits: Logits or log-probabilities, `(T, N, classes)`. A log-softmax is always applied.
        targets: The labels, either padded to `(N, longest)` or concatenated.
        input_lengths: The number of steps of each sample.
        target_lengths: The number of labels of each sample.
        blank: The class that means "no label".
        reduction: "none", "sum", or "mean", which first divides each loss by its target length.
        zero_infinity: Whether an infeasible sample's loss is 0 instead of infinity. Its gradient
            is 0 either way.

    Returns:
        A scalar, or `(N,)` losses with "none". It is float32, or float64 for float64 logits.

    Raises:
        InvalidArgumentError: A label is the blank or out of range, the shapes or lengths do not
            fit together, or `reduction` is unknown.
        UnsupportedError: The backend cannot run this problem.
    """
    check_reduction(reduction)
    if torch.is_autocast_enabled(logits.device.type):
        logits = logits.to(wide_dtype(logits))
    lengths, frames = (torch.as_tensor(each).flatten() for each in (target_lengths, input_lengths))
    loss: Tensor = _forward(logits, targets, lengths, frames, blank, bool(zero_infinity))[0]
    if reduction == "mean":
        return (loss / lengths.clamp(min=1).to(loss.device, non_blocking=True)).mean()
    return loss.sum() if reduction == "sum" else loss
