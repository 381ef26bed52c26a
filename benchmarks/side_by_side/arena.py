"""The set-up that dnnbackend ("ours") and PyTorch ("the peer") share in a comparison."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import attrs
import numpy as np
import torch

import dnnbackend as dnn

Contender = Callable[[], Any]  # a call to time; it returns a tensor, or a tuple of them


class Pair(NamedTuple):
    """The same values, in each library's own memory."""

    ours: dnn.Tensor
    peer: torch.Tensor


@attrs.frozen
class Contest:
    """One comparison. The fastest of the `peers` counts."""

    label: str
    ours: Contender
    peers: tuple[Contender, ...]
    oracle: Contender | None = None  # gives the expected answer, if the peers' cannot be used
    problem: dnn.Problem | None = None  # what ours solves, if it is not a method's `partial`


@attrs.frozen
class Arena:
    """One device, dtype and layout, with helpers that give both libraries the same data."""

    support: dnn.DnnSupport
    peer_device: str
    dtype: str
    layout: str
    miniature: bool = False  # tiny problems, to check the answers without timing them

    @property
    def is_gpu(self) -> bool:
        return self.peer_device != "cpu"

    @property
    def peer_format(self) -> dict[str, Any]:
        is_last = self.layout == "channels_last"
        return {
            "device": self.peer_device,
            "dtype": getattr(torch, self.dtype),
            "memory_format": torch.channels_last if is_last else torch.contiguous_format,
        }

    def size(self, full: int, miniature: int) -> int:
        return min(full, miniature) if self.miniature else full

    def put(self, array: np.ndarray, dtype: str | None = None) -> Pair:
        array, layout = array.astype(dtype or self.dtype), None
        peer = torch.tensor(array, device=self.peer_device)
        if array.ndim == 4:
            layout, peer = self.layout, peer.to(memory_format=self.peer_format["memory_format"])
        return Pair(self.support.device.to_device(array, layout=layout), peer)

    def random(self, *shape: int, scale: float = 1.0, dtype: str | None = None) -> Pair:
        values = np.random.default_rng(torch.randint(2**31, ()).item()).random(shape, np.float32)
        return self.put((values - 0.5) * (2 * scale), dtype)

    def image(self, *shape: int, scale: float = 1.0) -> Pair:
        """A random `(N, C, *spatial)` tensor, in the arena's layout."""
        return self.random(*shape, scale=scale)

    def wait(self) -> None:
        self.support.device.synchronize()  # this waits for the whole device, including the peer

    def our_graph(self, function: Contender, calls: int = 1) -> Contender:
        """Captures `calls` calls in a graph, and returns a function that replays it."""
        function()  # plan first: planning is not allowed during a capture
        with self.support.device.capture() as graph:
            for _ in range(calls - 1):
                function()
            result = function()

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    def peer_graph(self, function: Contender, calls: int = 1) -> Contender:
        """Like `our_graph`, for PyTorch. On the CPU it only repeats the call."""
        if not self.is_gpu:
            return lambda: [function() for _ in range(calls)][-1]
        function()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(calls - 1):
                function()
            result = function()

        # The graph reads the function's tensors without owning them, so keep the function alive.
        def replay(keep_alive: Contender = function) -> Any:
            graph.replay()
            return result

        return replay

    def tunings(self, function: Contender) -> tuple[Contender, ...]:
        """The peer with `cudnn.benchmark` on and off. On the CPU, only the peer itself."""
        if not self.is_gpu:
            return (function,)
        return tuple(cudnn_benchmark(is_on)(function) for is_on in (True, False))


class Layer(abc.ABC):
    """A layer of a network, without its batch size, type and layout. It prints as its sizes."""

    directions: ClassVar[tuple[str, ...]] = "forward", "backward"
    dtypes: ClassVar[tuple[str, ...]] = "float16", "bfloat16", "float32"
    layouts: ClassVar[tuple[str, ...]] = ()  # by default, the usual one for each type
    has_images: ClassVar[bool] = True  # or else the layout makes no difference
    is_captured: ClassVar[bool] = True  # or else it is timed by the wall clock
    is_chaotic: ClassVar[bool] = False  # whether rounding errors grow beyond any fixed tolerance

    @property
    @abc.abstractmethod
    def family(self) -> str: ...

    @abc.abstractmethod
    def contest(self, arena: Arena, direction: str, batch: int) -> Contest: ...

    def target(self, direction: str) -> str | None:
        """The name of a target that it counts for, besides its family's."""
        return None


def by(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def square(size: int | tuple[int, ...]) -> tuple[int, ...]:
    return size if isinstance(size, tuple) else (size, size)


@contextlib.contextmanager
def cudnn_benchmark(is_on: bool) -> Iterator[None]:
    # PyTorch's algorithm cache is keyed by allow_tf32 but not by benchmark, so the first setting
    # would choose for both. Toggle allow_tf32 too, which has no effect on float16.
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.allow_tf32
    cudnn.benchmark = cudnn.allow_tf32 = is_on
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = before


def backward_of(forward: Callable[[], torch.Tensor], dy: torch.Tensor) -> Contender:
    """The backward pass of one PyTorch operation, without the autograd engine's cost."""
    with torch.enable_grad():
        y = forward()

    def backward() -> tuple[torch.Tensor, ...]:
        gradients = y.grad_fn(dy)
        listed = gradients if isinstance(gradients, tuple) else (gradients,)
        return tuple(each for each in listed if each is not None)

    return backward


def backward_through(
    forward: Callable[..., torch.Tensor], inputs: tuple[torch.Tensor, ...], dy: torch.Tensor
) -> Contender:
    """The backward pass of several operations. It can be captured only on the forward's stream."""
    leaves = tuple(map(leaf, inputs))
    with torch.enable_grad():
        y = forward(*leaves)
    return lambda: torch.autograd.grad(y, leaves, dy, retain_graph=True)


def leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_()
