"""Records a sequence of launches, to replay them later with a single launch.

While the caller's code runs, calls are only recorded. The vendor's stream capture runs afterwards,
on a private stream, so that a mistake in the caller's code cannot invalidate the caller's streams.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from dnnbackend.errors import CaptureError
from dnnbackend.interrupts import ensuring
from dnnbackend.locks import new_lock
from dnnbackend.runtime import captures
from dnnbackend.runtime.allocator import Allocator, block_size
from dnnbackend.runtime.imports import hand_back, loans_among
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.stream import Stream, finish
from dnnbackend.runtime.tensor import Tensor

if TYPE_CHECKING:
    from dnnbackend.runtime.device import Device

Enqueue = Callable[[Stream], None]

_MAX_OVERSIZE = 4  # a reused block may be up to this many times the requested size


class _Pool(Allocator):
    """Keeps its blocks for the graph's lifetime. Later calls in the capture reuse freed ones."""

    def __init__(self, source: Allocator) -> None:
        self.blocks: dict[int, DeviceMemory] = {}
        self._source = source
        self._idle = collections.defaultdict[int, list[DeviceMemory]](list)  # by size
        self._closed = False

    def allocate(self, nbytes: int, stream: Stream) -> int:
        size = wanted = block_size(nbytes)
        while size <= _MAX_OVERSIZE * wanted:
            if blocks := self._idle.get(size):
                return blocks.pop().pointer
            size = block_size(size + 1)
        block = DeviceMemory.allocate(self._source, wanted, stream)
        self.blocks[block.pointer] = block
        return block.pointer

    def deallocate(self, pointer: int, nbytes: int, stream: Stream) -> None:
        block = self.blocks[pointer]
        if stream not in block.users:  # this stream may still be reading a result
            block.users += (stream,)
        self._idle[block.nbytes].append(block)
        if self._closed:
            self.close()

    def close(self) -> None:
        """Releases the idle blocks now, and each live result's block when that result is freed."""
        self._closed = True
        idle, self._idle = self._idle, collections.defaultdict(list)
        for blocks in idle.values():
            for block in blocks:
                del self.blocks[block.pointer]


class Recorder:
    """The launches of one capture, and the memory that they touch."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.pools: dict[int, _Pool] = {}
        self.reads: set[DeviceMemory] = set()
        self.writes: set[DeviceMemory] = set()
        self.results: list[weakref.ref[DeviceMemory]] = []
        self.is_open = True
        self._launches: list[tuple[Callable[[Any], None], Any, object]] = []

    def allocator(self, source: Allocator) -> Allocator:
        return self.pools.setdefault(id(source), _Pool(source))

    def note(self, tensor: Tensor, written: bool) -> Tensor:
        """Records the use of a tensor, and returns the tensor to launch with.

        For memory from the graph's pool that is a non-owning alias, so the block can be reused.
        """
        memory = tensor.memory
        if not any(memory.allocator is pool for pool in self.pools.values()):
            (self.writes if written else self.reads).add(memory)
            return tensor
        if written:
            self.results.append(weakref.ref(memory))
        unowned = DeviceMemory(self.device, memory.pointer, memory.nbytes)
        return Tensor(unowned, tensor.spec, tensor.pointer)

    def add(self, launch: Callable[[Any], None], call: Any, needs: object) -> None:
        """Records a launch. `needs` is kept alive with it."""
        self._launches.append((launch, call, needs))

    def enqueue(self, stream: Stream) -> None:
        for launch, call, _ in self._launches:
            call.stream = stream
            launch(call)

    def close_pools(self) -> None:
        for pool in self.pools.values():
            pool.close()


def _retire(recorder: Recorder, replay_token: DeviceMemory, launch: Enqueue) -> None:
    """Waits for the last replay, then releases the plans, the memory and the vendor's graph."""
    finish(replay_token.users, launch)
    recorder.close_pools()


class Graph:
    """The calls recorded by one `with device.capture()` block, ready to replay.

    It keeps their operands, scratch and plans alive.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._launch: Enqueue | None = None
        self._lock = new_lock()

    def _build(self, recorder: Recorder) -> None:
        recorder.is_open = False
        launch = self.device.build_graph(recorder.enqueue)
        # Each replay counts as a write to this empty block, so that replays never overlap.
        replay_token = DeviceMemory(self.device, 0, 0)
        blocks = [block for pool in recorder.pools.values() for block in pool.blocks.values()]
        self._reads = recorder.reads - recorder.writes
        self._writes = [replay_token, *blocks, *recorder.writes]
        self._results = [result for result in recorder.results if result() is not None]
        self._loans = loans_among(recorder.reads | recorder.writes)
        clean_up = _retire, recorder, replay_token, launch
        weakref.finalize(self, captures.defer_until_capture_ends, *clean_up).atexit = False
        self._launch = launch

    def replay(self, *, stream: Stream | None = None) -> None:
        """Enqueues the recorded calls.

        They read the current contents of their operands, and write the same result tensors each
        time. A replay is ordered against other streams like any call.

        Args:
            stream: The stream to run on; the device's default stream by default.

        Raises:
            CaptureError: The capture failed or has not ended, or another graph is being captured.
            InvalidArgumentError: The stream is closed, or belongs to another device.
        """
        stream = self.device.resolve_stream(stream)
        if self._launch is None:
            raise CaptureError("the graph cannot be replayed: its capture failed, or has not ended")
        if captures.tracers:
            captures.refuse_in_trace("replay a graph", "make the graph's calls in the function")
        if captures.recorders or stream.shared:
            captures.refuse("another graph", stream)
        with self._lock:
            for loan in self._loans:
                loan.borrow_again(stream)
            for memory in self._reads:
                if stream not in memory.users:
                    memory.before_read(stream)
            for memory in self._writes:
                memory.before_write(stream)
            for reference in self._results:
                if (result := reference()) is not None:
                    result.before_write(stream)
            self._launch(stream)
            hand_back(self._loans)

    def __repr__(self) -> str:
        return f"<Graph on {self.device}>"


@contextlib.contextmanager
def capture(device: Device) -> Iterator[Graph]:
    if captures.recorder():
        raise CaptureError("this thread is already capturing")
    captures.refuse_in_trace("capture a graph", "capture the call of its program")
    graph, recorder, thread = Graph(device), Recorder(device), threading.get_ident()

    def end() -> None:
        captures.recorders.pop(thread, None)
        if graph._launch is None:
            recorder.close_pools()

    try:
        with ensuring(end):
            captures.recorders[thread] = recorder
            yield graph
            graph._build(recorder)
    finally:
        captures.run_deferred()
