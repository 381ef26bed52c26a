"""Says what ran where in one call of a compiled model, and why."""

import collections
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch.fx import GraphModule

import dnnbackend as dnn
from dnnbackend.torch.compiler.backend import NAME
from dnnbackend.torch.compiler.caching import Served, observer

_NO_GRAPH = f"""Dynamo gave {NAME} no graph, so PyTorch ran the call. That happens:
  with another backend, or while compiling is disabled
  once Dynamo has compiled the same code 8 times, until torch.compiler.reset()
  after `module.compile()` on a class of torch.nn itself; use torch.compile(module)
  if Dynamo cannot trace the code; TORCH_LOGS=graph_breaks then says why"""


@attrs.frozen(repr=False)
class Explanation:
    """What `explain` found. Printing it gives the whole account.

    Attributes:
        programs: The programs that ran, in order.
        ours: How many calls of each ATen operator they stand for.
        left: How many calls PyTorch made, for each operator and reason. A graph that PyTorch ran
            as a whole counts as one call of "graph".
    """

    programs: tuple[dnn.Program, ...]
    ours: Mapping[str, int]
    left: Mapping[tuple[str, str], int]
    _text: str

    def __repr__(self) -> str:
        return self._text


def explain(
    model: Callable[..., Any],
    /,
    *inputs: Any,
    options: dict[str, Any] | None = None,
    **keywords: Any,
) -> Explanation:
    """Calls a model once through `torch.compile`, and says what ran where, and why.

    The call follows the caller's gradient mode and autocast, and has its usual effects.

    Args:
        model: A module or a function. It may be compiled already, with this backend.
        *inputs: Its arguments.
        options: Those of `torch.compile`, for a model that is not compiled yet.
        **keywords: Its keyword arguments.

    Raises:
        InvalidArgumentError: `options` is given for a compiled model.
    """
    if not (
        hasattr(model, "_torchdynamo_orig_callable") or getattr(model, "_compiled_call_impl", None)
    ):
        model = torch.compile(model, backend=NAME, options=options)
    elif options is not None:
        raise dnn.InvalidArgumentError("options cannot apply to a model that is compiled already")
    runs: list[tuple[GraphModule, Served]] = []
    token = observer.set(lambda graph, served: runs.append((graph, served)))
    try:
        model(*inputs, **keywords)
    finally:
        observer.reset(token)
    programs: list[dnn.Program] = []
    ours, left = collections.Counter[str](), collections.Counter[tuple[str, str]]()
    lines = [] if runs else [_NO_GRAPH]
    for number, (graph, served) in enumerate(runs, 1):
        if not isinstance(served, str):
            programs += served.executable.programs
        ours += _ours(served)
        left += _left(served)
        lines += f"graph {number}", textwrap.indent("\n".join(_account(graph, served)), "  ")
    summary = (
        f"{len(runs)} graph(s): {ours.total()} call(s) in {len(programs)} program(s), "
        f"and {left.total()} in PyTorch"
    )
    return Explanation(tuple(programs), dict(ours), dict(left), "\n".join([summary, *lines]))


def _ours(served: Served) -> collections.Counter[str]:
    if isinstance(served, str):
        return collections.Counter()
    calls = (call for call in served.executable.calls if call not in served.executable.declined)
    return collections.Counter(call.op.overloadpacket.__name__ for call in calls)


def _left(served: Served) -> collections.Counter[tuple[str, str]]:
    if isinstance(served, str):
        return collections.Counter([("graph", served)])
    declined = served.executable.declined.items()
    return collections.Counter((call.op.overloadpacket.__name__, why) for call, why in declined)


def _account(graph: GraphModule, served: Served) -> list[str]:
    lines = []
    if (ending := getattr(graph, "compile_subgraph_reason", None)) and ending.graph_break:
        lines.append("ends in a graph break: " + ending.reason.strip().partition("\n")[0])
    if isinstance(served, str):
        return [*lines, f"PyTorch runs all of it, since {served}"]
    if served.has_graph or served.obstacle:
        lines.append(
            "one GPU graph" if served.has_graph else f"no GPU graph, since {served.obstacle}"
        )
    if ours := _ours(served):
        lines.append("in programs: " + ", ".join(f"{n} {name}" for name, n in ours.most_common()))
    if served.executable.fixed:
        lines.append(f"in PyTorch, once: {len(served.executable.fixed)} call(s) on constants")
    lines += (f"in PyTorch: {n} {name}, since {why}" for (name, why), n in _left(served).items())
    return lines + [program.explain() for program in served.executable.programs]
