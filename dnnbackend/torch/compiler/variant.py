"""How a graph runs for one set of shapes and weights."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import torch

import dnnbackend as dnn
from dnnbackend.locks import new_lock
from dnnbackend.torch.compiler.executable import Executable
from dnnbackend.torch.compiler.replaying import Replay, Turns, obstacle_to_capture

log = logging.getLogger("dnnbackend")

building = new_lock()  # a program cannot be compiled while any thread captures


class Variant:
    """An executable, and on a GPU the graph that replays it.

    Attributes:
        obstacle: Why a GPU has no such graph.
        is_pinned: Whether a graph of the caller's may launch it, so that it must be kept.
    """

    def __init__(self, executable: Executable, weights: Collection[int], turns: Turns) -> None:
        self.executable, self.is_pinned = executable, False
        self._weights, self._turns = weights, turns
        self._is_on_gpu = executable.device.type == "cuda"
        self.obstacle = obstacle_to_capture(executable) if self._is_on_gpu else None
        self.replay: Replay | None = None
        self._wants_graph = (
            self._is_on_gpu and executable.calls != executable.aside and not self.obstacle
        )
        self._changed = executable.recording.changed_inputs
        self._inputs = list(executable.recording.inputs.values())

    def run(self, arguments: Sequence[Any]) -> Any:
        if is_capturing := self._is_on_gpu and torch.cuda.is_current_stream_capturing():
            self.is_pinned = True
        elif self.replay:
            return self.replay.run(arguments)
        has_own_graphs = not (is_capturing or self._wants_graph)
        outputs = self.executable.finish(arguments, self.executable.run(arguments, has_own_graphs))
        if self._wants_graph and not is_capturing:
            self._capture(arguments)  # after a run, which has loaded the kernels
        return outputs

    def _capture(self, arguments: Sequence[Any]) -> None:
        with building:
            try:
                self.replay = self.replay or Replay(
                    self.executable, arguments, self._weights, self._turns
                )
            except (RuntimeError, dnn.DnnError) as error:
                cause = str(error).partition("\n")[0]
                self._wants_graph, self.obstacle = False, f"its capture failed: {cause}"
                log.warning("a compiled model runs stage by stage, since %s", self.obstacle)

    def writes_to_an_alias(self, arguments: Sequence[Any]) -> bool:
        """The calls were recorded, and reordered, for inputs that are apart."""
        if not self._changed:
            return False
        storages = [arguments[at].untyped_storage().data_ptr() for at in self._inputs]
        changed = [arguments[at].untyped_storage().data_ptr() for at in self._changed]
        distinct = set(changed)
        return sum(map(distinct.__contains__, storages)) > len(distinct)
