"""The GPU graphs of one program. A graph is for fixed addresses, but a caller's may change."""

from collections.abc import Callable, Collection, Mapping

from dnnbackend.locks import new_lock
from dnnbackend.programs.views import is_dense
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.graph import Graph
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

_MOST_GRAPHS = 4

Record = Callable[[Mapping[str, Tensor], Tensor], None]  # takes the tensors and the scratch


class Graphs:
    """A steady loop gets the same few addresses from its allocator, and a graph for each set.

    Once there are too many sets, the tensors that move are copied through places of their own.
    """

    def __init__(
        self, device: Device, allocator: Allocator, scratch: TensorSpec, results: Collection[str]
    ) -> None:
        self._device, self._allocator, self._results = device, allocator, results
        self._scratch_spec = scratch
        self._scratch: Tensor | None = None
        self._places: dict[str, Tensor] = {}
        self._graphs: dict[tuple[int, ...], Graph] = {}  # by the tensors' addresses
        self._lock = new_lock()  # all calls use the same scratch and places

    @property
    def staging_bytes(self) -> int:
        return sum(place.memory.nbytes for place in list(self._places.values()))

    def launch(
        self,
        tensors: Mapping[str, Tensor],
        written: Collection[str],
        stream: Stream,
        record: Record,
    ) -> None:
        """The tensors always come in one order. The stream already follows their other uses."""
        with self._lock:
            if (graph := self._graphs.get(self._addresses(tensors))) is None:
                graph = self._new_graph(tensors, written, stream, record)
            for name, place in self._places.items():
                if name in self._results:
                    place.memory.before_write(stream)
                else:
                    self._device._copy_memory(tensors[name], place, stream)
            graph.replay(stream=stream)
            for name, place in self._places.items():
                if name in written:
                    self._device._copy_memory(place, tensors[name], stream)

    def _addresses(self, tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
        return tuple([self._places.get(name, each).pointer for name, each in tensors.items()])

    def _new_graph(
        self,
        tensors: Mapping[str, Tensor],
        written: Collection[str],
        stream: Stream,
        record: Record,
    ) -> Graph:
        device = self._device
        if len(self._graphs) == _MOST_GRAPHS:
            seen = zip(self._addresses(tensors), *self._graphs, strict=True)
            self._graphs.clear()
            for (name, tensor), addresses in zip(tensors.items(), seen, strict=True):
                # Copying back a tensor with gaps would overwrite what lies in them.
                if len(set(addresses)) > 1 and (name not in written or is_dense(tensor.spec)):
                    self._places[name] = self._allocated(tensor.spec, stream)
        self._scratch = self._scratch or self._allocated(self._scratch_spec, stream)
        # The graph must not keep the caller's tensors alive, so it gets only their addresses.
        unowned, addresses = DeviceMemory(device, 0, 0), self._addresses(tensors)
        aliases = {
            name: Tensor(unowned, tensor.spec, address)
            for (name, tensor), address in zip(tensors.items(), addresses, strict=True)
        }
        with device.capture() as graph:
            record(aliases, self._scratch)
        self._graphs[addresses] = graph
        return graph

    def _allocated(self, spec: TensorSpec, stream: Stream) -> Tensor:
        return self._device.empty(spec, stream=stream, allocator=self._allocator)
