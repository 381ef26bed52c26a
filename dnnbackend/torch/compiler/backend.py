"""What Dynamo calls for `torch.compile(model, backend="dnnbackend")`."""

import functools
import importlib.metadata
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

import dnnbackend as dnn
from dnnbackend.torch.compiler.caching import HELD, CompiledGraph
from dnnbackend.torch.compiler.constants import thaw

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
    graph, attributes = _with_attributes_as_inputs(graph)
    compiled = CompiledGraph(graph, [*attributes, *examples], is_frozen)
    return functools.partial(compiled.run, *attributes) if attributes else compiled.run


compile_graph.reset = thaw  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it


def is_tracing_for_us() -> bool:
    """Whether Dynamo is making a graph for this backend. Call it only from code that it traces."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend = InstructionTranslator.current_tx().output.compiler_fn
    return getattr(backend, "compiler_fn", backend) is compile_graph


# This is `torch.compiler.assume_constant_result`, which would import Dynamo.
is_tracing_for_us._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_frozen(options: Mapping[str, Any]) -> bool:
    for name in options.keys() - {"freeze"}:
        raise dnn.InvalidArgumentError(f"{NAME} has no option {name!r}; its only one is 'freeze'")
    if not isinstance(freeze := options.get("freeze", False), bool):
        raise dnn.InvalidArgumentError(f"the option 'freeze' must be True or False, not {freeze!r}")
    return freeze


def _with_attributes_as_inputs(graph: GraphModule) -> tuple[GraphModule, list[torch.Tensor]]:
    """Under some of Dynamo's settings a graph holds its weights. They become its first inputs."""
    nodes = graph.graph.find_nodes(op="get_attr")
    values = {node: operator.attrgetter(node.target)(graph) for node in nodes}
    held = {node: value for node, value in values.items() if isinstance(value, torch.Tensor)}
    if not held:
        return graph, []
    new = Graph()
    copies = {node: new.placeholder(f"{HELD}{node.name}") for node in held}
    for node, placeholder in copies.items():
        placeholder.meta.update(node.meta)
    new.output(new.graph_copy(graph.graph, copies))
    return GraphModule(graph, new), list(held.values())


def register() -> None:
    """For a checkout that is not installed. Otherwise Dynamo finds the name by itself."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name=NAME):
        from torch._dynamo import register_backend  # it takes a second to import

        register_backend(compile_graph, name=NAME)
