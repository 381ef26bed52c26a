"""How a graph runs for one set of shapes and weights."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import torch

import dnnbackend as dnn
from dnnbackend.torch.compiler.executable import Executable
from dnnbackend.torch.compiler.replaying import Replay, Turns, obstacle_to_capture

log = logging.getLogger("dnnbackend")


class Variant:
    """An executable, and on a GPU the graph that replays it.

    Attributes:
        obstacle: Why a GPU has no such graph.
        is_pinned: Whether a graph of the caller's may launch it, so that it must be kept.
    """

    def __init__(self, executable: Executable) -> None:
        self.executable, self.is_pinned = executable, False
        self._is_on_gpu = executable.device.type == "cuda"
        self.obstacle = obstacle_to_capture(executable) if self._is_on_gpu else None
        self.replay: Replay | None = None
        self._changed = executable.recording.changed_inputs
        self._inputs = list(executable.recording.inputs.values())

    def first_run(self, arguments: Sequence[Any], weights: Collection[int], turns: Turns) -> Any:
        """A run without a graph loads the kernels, which a capture may not do."""
        executable = self.executable
        is_captured = self._is_on_gpu and not self.obstacle and bool(executable.calls)
        outputs = executable.outputs(executable.run(arguments, has_own_graphs=not is_captured))
        if is_captured:
            try:
                self.replay = Replay(executable, arguments, weights, turns)
            except (RuntimeError, dnn.DnnError) as error:
                self.obstacle = "its capture failed: " + str(error).partition("\n")[0]
                log.warning("a compiled model runs stage by stage, since %s", self.obstacle)
        return outputs

    def run(self, arguments: Sequence[Any]) -> Any:
        if is_capturing := self._is_on_gpu and torch.cuda.is_current_stream_capturing():
            self.is_pinned = True
        elif self.replay:
            return self.replay.run(arguments)
        return self.executable.outputs(self.executable.run(arguments, not is_capturing))

    def writes_to_an_alias(self, arguments: Sequence[Any]) -> bool:
        """The calls were recorded, and reordered, for inputs that are apart."""
        if not self._changed:
            return False
        storages = [arguments[at].untyped_storage().data_ptr() for at in self._inputs]
        changed = [arguments[at].untyped_storage().data_ptr() for at in self._changed]
        distinct = set(changed)
        return sum(map(distinct.__contains__, storages)) > len(distinct)
