"""Makes PyTorch operators of functions that allocate their results and then call `bridge.run`."""

import inspect
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from dnnbackend.torch import replays
from dnnbackend.torch.bridge import no_second_derivative
from dnnbackend.torch.tensors import is_eager

_Function = Callable[..., Any]


def graph_node(name: str, gradients: _Function, save: _Function | None) -> _Function:
    """A function that adds a finished call to autograd's graph, and returns its results.

    It takes the call's arguments, and then a sequence: the results, and anything more for `save`.
    """

    def forward(ctx: Any, *arguments: Any) -> Any:
        if save:
            save(ctx, arguments[:-1], *arguments[-1])
        return arguments[-1][0]

    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_as_tuple(gradients(ctx, *dys)), None

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node: Any = type(f"dnnbackend_{name}", (torch.autograd.Function,), members)
    # `Function.apply` adds only what functorch needs, which is never active here.
    apply: _Function = super(torch.autograd.Function, node).apply
    return apply


def _hashable(setting: Any) -> Any:
    kind = type(setting)
    if kind is float:
        return setting.hex()  # which tells 0 from -0, and matches NaN
    return tuple(setting) if kind is list else setting


class Eager:
    """Runs `function` by a replay where it can, and records no gradients.

    Each new kind of call goes to `checked`, which does the same after it has checked the types.
    """

    def __init__(self, function: _Function, checked: _Function) -> None:
        self._function, self._checked = function, checked
        parameters = enumerate(inspect.signature(function).parameters.values())
        kinds = {at: each.annotation in (Tensor, Tensor | None) for at, each in parameters}
        self._setting_places = [at for at, is_tensor in kinds.items() if not is_tensor]
        self._places = [at for at, is_tensor in kinds.items() if is_tensor]
        self.tensors = itemgetter(*self._places) if self._places[1:] else itemgetter(slice(1))

    def __call__(self, arguments: Sequence[Any]) -> Any:
        """The results; or None, with nothing done, if a tensor needs PyTorch's dispatcher."""
        tensors = self.tensors(arguments)
        settings = self, *[_hashable(arguments[at]) for at in self._setting_places]
        if (results := replays.repeat(settings, tensors)) is not None:
            return results
        if not replays.are_plain(tensors):
            return None
        if distinct := self._made_distinct(arguments):
            return self(distinct)
        with torch.no_grad():
            if replays.is_unrepeatable(settings, tensors):
                return self._function(*arguments)
            return replays.learn(settings, tensors, lambda: self._checked(*arguments))

    def _made_distinct(self, arguments: Sequence[Any]) -> list[Any] | None:
        """If a tensor is given twice, the arguments with an alias in its second place."""
        seen = set()
        for at in self._places:
            if (each := arguments[at]) is not None and id(each) in seen:
                return [*arguments[:at], each.detach(), *arguments[at + 1 :]]
            seen.add(id(each))
        return None


class Operator:
    """The operator `dnnbackend::NAME`. An eager call goes around `torch.library`, which is slow.

    Args:
        name: The operator's.
        function: It is given all its arguments, by position.
        fake: Gives a compiler the results' shapes. By default that is `function`, which must then
            accept symbolic sizes.
    """

    def __init__(self, name: str, function: _Function, fake: _Function | None = None) -> None:
        self._name, self._label = name, f"dnnbackend::{name}"
        self._registered = torch.library.custom_op(self._label, function, mutates_args=())
        self._registered.register_fake(fake or function)
        self._eager = Eager(function, self._registered)

    def register_autograd(self, gradients: _Function, save: _Function | None = None) -> None:
        """Takes what `torch.library.register_autograd` does. Every operator needs this."""
        self._registered.register_autograd(gradients, setup_context=save)
        self._node = graph_node(self._name, gradients, save)

    def __call__(self, *arguments: Any) -> Any:
        if not is_eager():
            return self._registered(*arguments)
        if profiler._is_profiler_enabled:
            with torch._C._profiler._RecordFunctionFast(self._label):
                results = self._eager(arguments)
        else:
            results = self._eager(arguments)
        if results is None:
            return self._registered(*arguments)
        if torch.is_grad_enabled():
            for each in self._eager.tensors(arguments):
                if each is not None and each.requires_grad:
                    return self._node(*arguments, [results])
        return results


def differentiable(
    name: str, forward: _Function, backward: _Function, results: str = "y"
) -> Operator:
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
    forward_operator = Operator(name, forward)
    backward_operator = Operator(f"{name}_backward", backward)
    arguments = list(inspect.signature(forward).parameters)
    parameters = list(inspect.signature(backward).parameters)
    wanted = [each for each in parameters if each != "dy"]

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
        known = {"dy": dy, **tensors, **ctx.settings}
        found = _as_tuple(backward_operator(*[known[each] for each in parameters]))
        return tuple(
            found[at] if needed else None for at, needed in enumerate(ctx.needs_input_grad)
        )

    forward_operator.register_autograd(gradients, save)
    backward_operator.register_autograd(no_second_derivative(name))
    return forward_operator


def _as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else results
