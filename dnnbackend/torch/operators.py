"""Makes PyTorch operators of functions that allocate their results and then call `bridge.run`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dnnbackend.torch.bridge import no_second_derivative


def operator(name: str, function: Callable[..., Any]) -> Any:
    """The function also gives a compiler the results' shapes, so it must accept symbolic sizes."""
    defined = torch.library.custom_op(f"dnnbackend::{name}", function, mutates_args=())
    defined.register_fake(function)
    return defined


def differentiable(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any], results: str = "y"
) -> Any:
    """Defines the operators `name` and `name_backward`, and returns the first.

    Args:
        name: The forward operator's.
        forward: Only its first result is differentiable.
        backward: It gives the gradients of `forward`'s first arguments. Its parameters' names say
            what it needs: `dy`, an argument or result of `forward`, `x_shape` for the shape of the
            first argument, or `needs_NAME` for whether an argument needs its gradient. No other
            tensor is saved, so the rest may be changed in place.
        results: Names for the results of `forward`.
    """
    forward_operator = operator(name, forward)
    backward_operator = operator(f"{name}_backward", backward)
    arguments = list(inspect.signature(forward).parameters)
    wanted = [each for each in inspect.signature(backward).parameters if each != "dy"]

    def save(ctx: Any, inputs: Any, output: Any) -> None:
        outputs = _as_tuple(output)
        known = dict(zip([*arguments, *results.split()], [*inputs, *outputs], strict=True))
        known["x_shape"] = inputs[0].shape
        for argument, needed in zip(arguments, ctx.needs_input_grad, strict=False):
            known[f"needs_{argument}"] = needed
        ctx.tensor_names = [each for each in wanted if isinstance(known[each], Tensor)]
        ctx.settings = {each: known[each] for each in wanted if each not in ctx.tensor_names}
        ctx.save_for_backward(*[known[each] for each in ctx.tensor_names])
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)  # or a kernel would fill the others' gradients with zeros

    def gradients(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * len(arguments)
        tensors = dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        found = _as_tuple(backward_operator(dy=dy, **tensors, **ctx.settings))
        return tuple(
            found[at] if needed else None for at, needed in enumerate(ctx.needs_input_grad)
        )

    forward_operator.register_autograd(gradients, setup_context=save)
    backward_operator.register_autograd(no_second_derivative(name))
    return forward_operator


def _as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else results
