"""Finds the graphs that must run in PyTorch as a whole, whatever their shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

# A graph without gradients computes the same without these.
GRADIENT_SWITCHES = (
    torch._C._set_grad_enabled,
    torch.autograd.grad_mode._enter_inference_mode,
    torch.autograd.grad_mode._exit_inference_mode,
)
# These affect only which calls are recorded.
_HARMLESS = frozenset(
    {
        *("_enter_autocast", "_exit_autocast", "_log_api_usage_once"),
        *("_sdpa_kernel", "_backend_from_string", "_assert", "_assert_scalar.default", "_check"),
        "_are_functorch_transforms_active",  # the adapter's functions ask that
    }
)
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_PLAIN = torch.Tensor, torch.nn.Parameter, int, float, bool, *_SYMBOLS


def reason_to_leave(graph: GraphModule, examples: Sequence[Any]) -> str | None:
    nodes = [node for node in graph.graph.nodes if node.op not in ("placeholder", "output")]
    if any(_needs_gradient(value) for node in nodes for value in _examples(node)):
        return "it needs gradients; for inference, call it under torch.no_grad()"
    for each in examples:
        if type(each) not in _PLAIN:
            return f"it takes a {type(each).__name__}"
        if isinstance(each, torch.Tensor) and (each.layout != torch.strided or each.is_nested):
            return "it takes a sparse or nested tensor"
    switches = [node for node in nodes if node.target is torch._C._set_grad_enabled]
    if switches and switches[-1].args[0] != torch.is_grad_enabled():
        return "it switches gradients on or off for its caller"
    for node in nodes:
        if node.op == "call_module" or _changes_state(node):
            return f"it calls {_name(node)}, which a program cannot replay"
    return None


def _examples(node: Node) -> list[Any]:
    return [each for each in tree_leaves(node.meta.get("example_value")) if each is not None]


def _needs_gradient(value: object) -> bool:
    """A view of a parameter says that it requires one even where gradients are off."""
    if not (isinstance(value, torch.Tensor) and value.requires_grad):
        return False
    is_parameter = isinstance(value, torch.nn.Parameter)
    return value.grad_fn is not None or not (is_parameter or value._is_view())


def _changes_state(node: Node) -> bool:
    """Whether it deals in something other than tensors and numbers, as a stream's switch does."""
    if node.op == "get_attr" or node.target in GRADIENT_SWITCHES or _name(node) in _HARMLESS:
        return False
    values = [value for each in (node, *node.all_input_nodes) for value in _examples(each)]
    if any(isinstance(value, torch.Stream | torch.Event) for value in values):
        return True
    return not any(isinstance(value, (torch.Tensor, *_SYMBOLS)) for value in values)


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))
