"""Finds, or makes, the variant of a graph that serves a call.

Dynamo gives one graph to every module of a class, and to many shapes. So a variant belongs to a
set of weights, and to the shapes and numbers of the other arguments.
"""

import collections
import contextvars
import functools
import logging
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

import dnnbackend as dnn
from dnnbackend.torch.bridge import DEVICE_TYPES, backend_for, in_forward_mode
from dnnbackend.torch.compiler.executable import REFUSALS, Executable
from dnnbackend.torch.compiler.recording import UnrecordableError, record
from dnnbackend.torch.compiler.replaying import Turns
from dnnbackend.torch.compiler.rms_norms import with_whole_rms_norms
from dnnbackend.torch.compiler.screening import reason_to_leave
from dnnbackend.torch.compiler.variant import Variant, building

log = logging.getLogger("dnnbackend")

HELD = "held_"  # begins the name of an input that was an attribute of its graph
MOST_VARIANTS = 16  # for each set of weights
# A full cache replaces a variant only if it lay idle while other shapes came so often.
MISSES_TO_REPLACE, _MISSES_KEPT = 16, 1024
# Weights are treated as inputs once they have been replaced so often in a row, each time so soon.
_MOST_LOST_SETS, _FEW_CALLS = 3, 16
_MOST_SETS = 256

Served = Variant | str  # or why PyTorch runs the whole graph
observer = contextvars.ContextVar[Callable[[GraphModule, Served], None] | None](
    "observer", default=None
)
# After a graph break, one graph may update a buffer that another reads. Neither may freeze it.
_frozen_graphs = weakref.WeakSet["CompiledGraph"]()
_updated = WeakIdKeyDictionary()  # the tensors that those write


@attrs.define
class _Entry:
    served: Served
    last_call: int

    @property
    def is_pinned(self) -> bool:
        return isinstance(self.served, Variant) and self.served.is_pinned


class _WeightSet:
    def __init__(self, anchors: Sequence[object], lose: Callable[[Any], None]) -> None:
        self.entries: dict[Hashable, _Entry] = {}
        self.calls = 0
        self._misses = collections.deque[tuple[int, Hashable]](maxlen=_MISSES_KEPT)
        self._anchors = [weakref.ref(each, lose) for each in anchors]

    def to_replace(self) -> Hashable | None:
        """The signature that was used longest ago, if the cache is full."""
        ages = {key: each.last_call for key, each in self.entries.items() if not each.is_pinned}
        return min(ages, key=ages.__getitem__) if len(ages) >= MOST_VARIANTS else None

    def admits(self, signature: Hashable) -> bool:
        """Notes a miss. Compiling takes seconds, so shapes that take turns must not oust others."""
        if (idlest := self.to_replace()) is None:
            return True
        self._misses.append((self.calls, signature))
        since = self.entries[idlest].last_call
        recent = [each for call, each in self._misses if call > since]
        return recent.count(signature) >= MISSES_TO_REPLACE


class _Arguments:
    """Which of a graph's arguments are weights, and the sets of weights that it has seen."""

    def __init__(self, weights: Sequence[int], inputs: Sequence[int], is_frozen: bool) -> None:
        self.weights, self.inputs = weights, inputs
        self.sets: dict[tuple[int, ...], _WeightSet] = {}
        self.lost: list[tuple[int, ...]] = []  # the identities of the last sets, if freed early
        self._pick: Callable[[Sequence[Any]], Sequence[Tensor]] = (
            operator.itemgetter(*weights)  # which is quick, but gives no tuple for just one
            if len(weights) > 1
            else lambda arguments: [arguments[at] for at in weights]
        )
        # That hash stands for the `id`, which would run any audit hooks for each weight.
        self._identify: Callable[[Tensor], int] = object.__hash__ if is_frozen else Tensor.data_ptr

    def identity(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """A program holds copies of frozen weights, and only the addresses of live ones."""
        return tuple(map(self._identify, self._pick(arguments)))

    def lose(self, identity: tuple[int, ...], _: object) -> None:
        if weight_set := self.sets.pop(identity, None):
            self.lost = [*self.lost, identity] if weight_set.calls < _FEW_CALLS else []


class CompiledGraph:
    def __init__(self, graph: GraphModule, examples: Sequence[Any], is_frozen: bool) -> None:
        self._graph, self._is_frozen, self._turns = graph, is_frozen, Turns()
        nodes = graph.graph.find_nodes(op="placeholder")
        self._device = _main_device(graph, examples)
        self._reason = reason_to_leave(graph, examples)
        if self._device.type not in DEVICE_TYPES:
            self._reason = f"no backend runs on {self._device}"
        if self._reason:
            log.info("PyTorch runs a whole graph, since %s", self._reason)
        tensors = [at for at, each in enumerate(examples) if isinstance(each, Tensor)]
        self._sizes = [at for at in range(len(examples)) if at not in tensors]
        self._floats = [at for at in tensors if _is_wrapped_number(nodes[at], examples[at])]
        weights = [at for at in tensors if _is_weight(nodes[at], examples[at])]
        inputs = sorted(set(tensors).difference(weights, self._floats))
        self._arguments = _Arguments(weights, inputs, is_frozen)
        self._pinned: list[_Arguments] = []  # earlier ones, with variants in the caller's graphs
        if is_frozen:
            with building:
                _frozen_graphs.add(self)

    def run(self, *arguments: Any) -> Any:
        if not (served := self._reason or self._known(arguments)):
            with building:
                served = self._known(arguments) or self._built(arguments)
        if isinstance(served, Variant) and served.writes_to_an_alias(arguments):
            served = "it writes to an input that shares memory with another"
        elif in_forward_mode():
            served = "it may need forward-mode derivatives"
        if observe := observer.get():
            observe(self._graph, served)
        return served.run(arguments) if isinstance(served, Variant) else self._graph(*arguments)

    def _signature(self, arguments: Sequence[Any], inputs: Sequence[int]) -> Hashable:
        """Dynamo's guards see to types, devices, autocast and the like."""
        return (
            backend_for(self._device),  # which follows `configure`
            *[(arguments[at].shape, arguments[at].stride()) for at in inputs],
            *[arguments[at] for at in self._sizes],
            *[repr(arguments[at].item()) for at in self._floats],
        )

    def _known(self, arguments: Sequence[Any]) -> Served | None:
        kinds = self._arguments
        if (weight_set := kinds.sets.get(kinds.identity(arguments))) is None:
            return None
        weight_set.calls += 1
        if (entry := weight_set.entries.get(self._signature(arguments, kinds.inputs))) is None:
            return None
        entry.last_call = weight_set.calls
        return entry.served

    def _built(self, arguments: Sequence[Any]) -> Served:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            log.warning("PyTorch runs a graph whose first call is in a capture; call it before")
            return "its first call is in a capture"
        weight_set, signature = self._weight_set(arguments)
        if not weight_set.admits(signature):
            return "the cache is full of shapes that are still in use"
        numbers = {at: arguments[at].item() for at in self._floats}
        try:
            recording = record(self._graph, [numbers.get(at, a) for at, a in enumerate(arguments)])
        except UnrecordableError as error:
            log.info("PyTorch runs a whole graph, since %s", error)
            return self._keep(weight_set, signature, str(error))
        if self._is_frozen:
            _updated.update((arguments[at], None) for at in recording.changed_inputs)
            for graph in _frozen_graphs:
                graph._thaw_updated_weights()
        elif changed := recording.changed_inputs.intersection(self._arguments.weights):
            self._treat_as_inputs(changed)
        weight_set, signature = self._weight_set(arguments)
        weights = set(self._arguments.weights)
        try:
            executable = Executable(
                with_whole_rms_norms(recording), arguments, weights, self._is_frozen, self._device
            )
        except dnn.CaptureError as error:  # another thread's, which will end
            return str(error)
        except REFUSALS as error:
            log.warning("PyTorch runs a whole graph, since a program was refused: %s", error)
            return self._keep(weight_set, signature, f"a program was refused: {error}")
        return self._keep(weight_set, signature, Variant(executable, weights, self._turns))

    def _keep(self, weight_set: _WeightSet, signature: Hashable, served: Served) -> Served:
        if (idlest := weight_set.to_replace()) is not None:
            self._wait_for_replays()
            del weight_set.entries[idlest]
        weight_set.entries[signature] = _Entry(served, weight_set.calls)
        return served

    def _wait_for_replays(self) -> None:
        """A variant that is dropped may still be running."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _weight_set(self, arguments: Sequence[Any]) -> tuple[_WeightSet, Hashable]:
        kinds = self._arguments
        identity = kinds.identity(arguments)
        if identity not in kinds.sets:
            if len(kinds.lost) >= _MOST_LOST_SETS or len(kinds.sets) >= _MOST_SETS:
                history = zip(kinds.weights, identity, *kinds.lost, *kinds.sets, strict=True)
                moving = {at for at, *seen in history if len(set(seen)) > 1}
                self._treat_as_inputs(moving or set(kinds.weights))
                return self._weight_set(arguments)
            weights = [arguments[at] for at in kinds.weights]
            anchors = weights if self._is_frozen else [each.untyped_storage() for each in weights]
            lose = functools.partial(kinds.lose, identity)
            kinds.sets[identity] = _WeightSet(anchors, lose)
        return kinds.sets[identity], self._signature(arguments, kinds.inputs)

    def _thaw_updated_weights(self) -> None:
        kinds, updated = self._arguments, set(map(object.__hash__, _updated))
        history = zip(kinds.weights, *kinds.sets, strict=True)
        if positions := {at for at, *seen in history if not updated.isdisjoint(seen)}:
            self._treat_as_inputs(positions)

    def _treat_as_inputs(self, positions: set[int]) -> None:
        sets = list(self._arguments.sets.values())
        entries = [entry for each in sets for entry in each.entries.values()]
        if any(each.is_pinned for each in entries):
            self._pinned.append(self._arguments)
        elif entries:
            self._wait_for_replays()
        weights = [at for at in self._arguments.weights if at not in positions]
        inputs = [*self._arguments.inputs, *positions]
        self._arguments = _Arguments(weights, inputs, self._is_frozen)


def _main_device(graph: GraphModule, examples: Sequence[Any]) -> torch.device:
    values = [*examples, *(node.meta.get("example_value") for node in graph.graph.nodes)]
    devices = (each.device for each in values if isinstance(each, Tensor))
    return next((each for each in devices if each.type != "cpu"), torch.device("cpu"))


def _is_weight(node: Node, tensor: Tensor) -> bool:
    """Whether it is a module's parameter or buffer, of a fixed shape. Dynamo names them so."""
    is_buffer = "_buffers_" in str(node.target) or str(node.target).startswith(HELD)
    example = node.meta.get("example_value", tensor)
    is_fixed = all(isinstance(size, int) for size in (*example.shape, *example.stride()))
    return (isinstance(tensor, torch.nn.Parameter) or is_buffer) and is_fixed


def _is_wrapped_number(node: Node, tensor: Tensor) -> bool:
    """Dynamo passes a float that may vary as a tensor, and takes it out again in the graph."""
    is_only_read = {user.target for user in node.users} == {"item"}
    return is_only_read and tensor.is_cpu and not tensor.dim()
