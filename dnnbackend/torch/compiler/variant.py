"""How a graph runs for one set of shapes and weights."""

import logging
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

import dnnbackend as dnn
from dnnbackend.locks import new_lock
from dnnbackend.torch.compiler.executable import Executable
from dnnbackend.torch.compiler.replaying import Replay, Turns, obstacle_to_capture

log = logging.getLogger("dnnbackend")

building = new_lock()  # a program cannot be compiled while any thread captures

_MOST_CAPTURES = 4  # the last is for inputs at any addresses


class _Captured(NamedTuple):
    replay: Replay
    addresses: dict[int, int]  # of the inputs that have not moved so far, by their positions
    number: int

    def fits(self, arguments: Sequence[Any]) -> bool:
        return all(arguments[at].data_ptr() == address for at, address in self.addresses.items())


class Variant:
    """An executable, and on a GPU the graph that replays it.

    Attributes:
        has_graph: Whether it has one, or will after a run.
        obstacle: Why a GPU has none.
        is_pinned: Whether a graph of the caller's may launch it, so that it must be kept.
    """

    def __init__(self, executable: Executable, weights: Collection[int], turns: Turns) -> None:
        self.executable, self._turns, self.is_pinned = executable, turns, False
        self._is_on_gpu = executable.device.type == "cuda"
        self.obstacle = obstacle_to_capture(executable) if self._is_on_gpu else None
        has_work = executable.calls != executable.aside
        self.has_graph = self._is_on_gpu and has_work and not self.obstacle
        self._changed = executable.recording.changed_inputs
        self._inputs = list(executable.recording.inputs.values())
        read = {buffer for call in executable.calls for buffer in call.reads}
        used = {buffer for buffer in read if buffer.device == executable.device}
        inputs = executable.recording.inputs.items()
        self._movable = {at for buffer, at in inputs if buffer in used and at not in weights}
        self._captured: _Captured | None = None

    def run(self, arguments: Sequence[Any]) -> Any:
        executable, captured = self.executable, self._captured
        if is_capturing := self._is_on_gpu and torch.cuda.is_current_stream_capturing():
            self.is_pinned = True
        elif captured and captured.fits(arguments):
            return captured.replay.run(arguments)
        has_own_graphs = not (is_capturing or self.has_graph)
        outputs = executable.finish(arguments, executable.run(arguments, has_own_graphs))
        if self.has_graph and not is_capturing:
            with building:
                self._capture(arguments)  # after a run, which has loaded the kernels
        return outputs

    def _capture(self, arguments: Sequence[Any]) -> None:
        addresses, count = {at: arguments[at].data_ptr() for at in self._movable}, 1
        if earlier := self._captured:
            if earlier.fits(arguments):  # another thread was first
                return
            count += earlier.number
            unmoved = addresses.items() & earlier.addresses.items()
            addresses = dict(unmoved) if count < _MOST_CAPTURES else {}
        moves = self._movable.difference(addresses)
        try:
            replay = Replay(self.executable, arguments, moves, self._turns)
        except (RuntimeError, dnn.DnnError) as error:
            cause = str(error).partition("\n")[0]
            self.has_graph, self.obstacle = False, f"its capture failed: {cause}"
            log.warning("a compiled model runs stage by stage, since %s", self.obstacle)
        else:
            self._captured = _Captured(replay, addresses, count)

    def writes_to_an_alias(self, arguments: Sequence[Any]) -> bool:
        """The calls were recorded, and reordered, for inputs that are apart."""
        if not self._changed:
            return False
        storages = [arguments[at].untyped_storage().data_ptr() for at in self._inputs]
        changed = [arguments[at].untyped_storage().data_ptr() for at in self._changed]
        distinct = set(changed)
        return sum(map(distinct.__contains__, storages)) > len(distinct)
