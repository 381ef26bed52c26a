"""One GPU graph for an executable's programs and PyTorch's calls between them."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dnnbackend.locks import new_lock
from dnnbackend.torch.bridge import backend_for
from dnnbackend.torch.compiler.executable import Executable, stored_part
from dnnbackend.torch.compiler.recording import Call, View, found

# Parts of the names of operators that wait for the GPU, to check or to size something.
_WAITING = (
    *("linalg", "cholesky", "lu_", "svd", "geqrf", "ormqr", "triangular_solve", "fft", "ctc_loss"),
    *("multinomial", "histc", "median", "mode", "repeat_interleave", "masked_scatter", "_rnn"),
)


def obstacle_to_capture(executable: Executable) -> str | None:
    for call in executable.declined:
        if call not in executable.aside and not _can_be_captured(call, executable.device):
            return f"{call.op} cannot be captured"
    return None


def _can_be_captured(call: Call, device: torch.device) -> bool:
    name, operands = call.op.overloadpacket.__name__, (call.arguments, call.keywords)
    is_masked = "index_put" in name and any(
        each.geometry.dtype in (torch.bool, torch.uint8) for each in found(View, call.arguments[1])
    )
    return (
        call.op.namespace
        in ("aten", "prims", "dnnbackend")  # another's may do anything on the host
        and not any(part in name for part in _WAITING)
        and not (is_masked or found(torch.Generator, operands))
        and all(buffer.device == device for buffer in call.reads + call.writes)
    )


class Turns:
    """Graphs that share their memory, and so must run one after another."""

    def __init__(self) -> None:
        self.lock = new_lock()
        self.graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()
        self.stream: torch.cuda.Stream | None = None  # of the last turn
        self.handle: int | None = None

    def move_to_current_stream(self, device: torch.device) -> None:
        stream = torch.cuda.current_stream(device)
        if self.stream is not None:
            stream.wait_stream(self.stream)
        self.stream, self.handle = stream, stream.cuda_stream


class Replay:
    """The caller gets copies of the graph's results.

    Inputs that move are copied through places of its own. It uses the others where they lie.
    """

    def __init__(
        self, executable: Executable, arguments: Sequence[Any], moves: Collection[int], turns: Turns
    ) -> None:
        self._executable, self._turns, self._device = executable, turns, executable.device
        recording, arguments = executable.recording, list(arguments)
        moving = {buffer: at for buffer, at in recording.inputs.items() if at in moves}
        with torch.inference_mode(False):  # so that they may be written in any mode
            for buffer, at in moving.items():
                arguments[at] = buffer.geometry.empty(self._device)
        with turns.lock:
            turns.move_to_current_stream(self._device)  # its work may still use the places' memory
            self._graph = torch.cuda.CUDAGraph()
            with _capturing(self._graph, next(iter(turns.graphs), None), self._device):
                self._results = executable.run(arguments, has_own_graphs=False)
            turns.graphs.add(self._graph)
        self._places = [stored_part(buffer, arguments[at]) for buffer, at in moving.items()]
        self._positions = list(moving.values())
        self._broadcast = [(n, b) for n, b in enumerate(moving) if 0 in b.geometry.strides]
        changed = recording.changed_inputs
        self._changed = [n for n, at in enumerate(self._positions) if at in changed]
        self._changed_in_place = changed.difference(moves)
        self._sources = [stored_part(buffer, each) for buffer, each in self._results.items()]
        self._streams: set[int] = set()

    def run(self, arguments: Sequence[Any]) -> Any:
        turns, device = self._turns, self._device
        given = [arguments[at] for at in self._positions]
        for number, buffer in self._broadcast:
            given[number] = stored_part(buffer, given[number])
        with turns.lock, torch._C._AutoDispatchBelowAutograd():
            if (handle := torch._C._cuda_getCurrentRawStream(device.index)) != turns.handle:
                turns.move_to_current_stream(device)
            if handle not in self._streams:
                self._note_stream(handle)
            _copy(self._places, given)
            self._graph.replay()
            # The GPU is busy from here on, so the rest takes none of the caller's time.
            tensors = {buffer: buffer.geometry.empty(device) for buffer in self._results}
            targets = [stored_part(buffer, each) for buffer, each in tensors.items()]
            _copy(targets, self._sources)
            _copy([given[n] for n in self._changed], [self._places[n] for n in self._changed])
        for at in self._changed_in_place:
            torch.autograd.graph.increment_version(arguments[at])
        return self._executable.finish(arguments, tensors)

    def _note_stream(self, handle: int) -> None:
        self._streams.add(handle)
        for place in self._places:
            place.record_stream(torch.cuda.current_stream(self._device))


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(sources[0])
        return
    for dtype in {each.dtype for each in targets}:  # some releases mishandle a mixed list
        alike = [at for at, each in enumerate(targets) if each.dtype == dtype]
        torch._foreach_copy_([targets[at] for at in alike], [sources[at] for at in alike])


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.ExternalStream:
    """PyTorch's streams come from a pool, so another thread could be using any of them."""
    own = backend_for(device).device.create_stream()
    stream = torch.cuda.ExternalStream(own.handle, device)  # type: ignore[no-untyped-call]
    stream.owner = own  # type: ignore[attr-defined]
    return stream


@contextlib.contextmanager
def _capturing(
    graph: torch.cuda.CUDAGraph, sibling: torch.cuda.CUDAGraph | None, device: torch.device
) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, it neither waits for the device nor empties the caches."""
    was_collecting = gc.isenabled()
    gc.disable()  # a finalizer that frees memory would break the capture
    try:
        with torch.cuda.stream(_capture_stream(device)):
            pool = sibling.pool() if sibling else None
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                _end_capture(graph, device)
    finally:
        if was_collecting:
            gc.enable()


def _end_capture(graph: torch.cuda.CUDAGraph, device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # PyTorch's generator refuses to draw until it has seen a capture end well.
        other = torch.cuda.CUDAGraph()
        other.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        other.capture_end()
        raise
