"""What Dynamo calls for `torch.compile(model, backend="dnnbackend")`."""

import functools
import importlib.metadata
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

import dnnbackend as dnn
from dnnbackend.torch.compiler.caching import CompiledGraph

NAME = "dnnbackend"


def compile_graph(
    graph: GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Programs are made at the first call with each set of shapes, so this does little."""
    if mode is not None:
        raise dnn.InvalidArgumentError(
            f"{NAME} has no mode {mode!r}; it always fuses, and replays a graph on a GPU"
        )
    is_frozen = _is_frozen(options or {})
    attributes = _attributes_as_inputs(graph)
    compiled = CompiledGraph(graph, [*attributes, *examples], is_frozen)
    return functools.partial(compiled.run, *attributes) if attributes else compiled.run


def _is_frozen(options: Mapping[str, Any]) -> bool:
    for name in options.keys() - {"freeze"}:
        raise dnn.InvalidArgumentError(f"{NAME} has no option {name!r}; its only one is 'freeze'")
    if not isinstance(freeze := options.get("freeze", False), bool):
        raise dnn.InvalidArgumentError(f"the option 'freeze' must be True or False, not {freeze!r}")
    return freeze


def _attributes_as_inputs(graph: GraphModule) -> list[torch.Tensor]:
    """Under some of Dynamo's settings a graph holds its weights. They become its first inputs."""
    attributes: list[torch.Tensor] = []
    for node in graph.graph.find_nodes(op="get_attr"):
        if isinstance(value := operator.attrgetter(node.target)(graph), torch.Tensor):
            with graph.graph.inserting_before(None):
                placeholder = graph.graph.placeholder(f"held_{node.name}")
            placeholder.meta.update(node.meta)
            node.replace_all_uses_with(placeholder)
            graph.graph.erase_node(node)
            attributes.insert(0, value)
    if attributes:
        graph.recompile()
    return attributes


def register() -> None:
    """For a checkout that is not installed. Otherwise Dynamo finds the name by itself."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name=NAME):
        from torch._dynamo import register_backend  # it takes a second to import

        register_backend(compile_graph, name=NAME)
