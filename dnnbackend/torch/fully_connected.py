"""The fully connected layer.

Its gradients are such layers too. So it has derivatives of any order, and a frozen weight costs no
product, which it would in `linear_backward`.
"""

import math
from typing import Any

from torch import Tensor

from dnnbackend.torch.activation import activate_backward, result_to_save
from dnnbackend.torch.bridge import run
from dnnbackend.torch.operators import Operator
from dnnbackend.torch.reductions import total
from dnnbackend.torch.signatures import type_checked
from dnnbackend.torch.tensors import autocast, may_be_differentiated


def _forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    side_input: Tensor | None,
    activation: str | None,
    keeps_reserve: bool,
) -> tuple[Tensor, Tensor]:
    method, shape = "linear_training" if keeps_reserve else "linear", [*x.shape[:-1], *w.shape[:1]]
    out = x.new_empty(shape), x.new_empty(shape) if keeps_reserve else None
    return run(method, x, w, bias=bias, side_input=side_input, activation=activation, out=out)


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    x, w, _, _, ctx.activation, _ = inputs
    y, reserve = output
    ctx.save_for_backward(x, w, reserve, result_to_save(y, ctx.activation))
    ctx.mark_non_differentiable(reserve)
    ctx.set_materialize_grads(False)  # or a kernel would fill the reserve's gradient with zeros


def _product(x: Tensor, w: Tensor) -> Tensor:
    y: Tensor = _linear(x, w, None, None, None, False)[0]
    return y


def _gradients(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    x, w, reserve, y = ctx.saved_tensors
    needs_x, needs_w, needs_bias, needs_side_input = ctx.needs_input_grad[:4]
    dtotal = dy if ctx.activation is None else activate_backward(reserve, y, dy, ctx.activation)
    count = math.prod(x.shape[:-1])
    rows = dtotal.reshape(count, w.shape[0])
    dx = _product(dtotal, w.t()) if needs_x else None
    dw = _product(rows.t(), x.reshape(count, w.shape[1]).t()) if needs_w else None
    dbias = total(rows, "sum", [0], False) if needs_bias else None
    return dx, dw, dbias, dtotal if needs_side_input else None, None, None


_linear = Operator("linear", _forward)
_linear.register_autograd(_gradients, _save)


@type_checked
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    side_input: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Computes `activation(torch.nn.functional.linear(x, weight, bias) + side_input)` in one call.

    It follows autocast. With an activation, it has no second derivative.

    Args:
        x: The input, `(..., in)`.
        weight: `(out, in)`.
        bias: `(out,)`.
        side_input: Added before the activation. It has the result's shape.
        activation: The name of an `ActivationMode`, such as "gelu".

    Raises:
        InvalidArgumentError: The shapes, types or devices do not fit together.
        UnsupportedError: The backend cannot run this problem.
    """
    operands = autocast(x, weight, bias, side_input)
    activation = None if activation == "identity" else activation
    keeps_reserve = activation is not None and may_be_differentiated(*operands)
    y: Tensor = _linear(*operands, activation, keeps_reserve)[0]
    return y
