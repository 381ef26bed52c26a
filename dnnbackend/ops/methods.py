"""The base of each family's public methods, which only pack their arguments."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypedDict

from dnnbackend.ops.operation import Operation, Result
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

Operand = Any  # a Tensor, or whatever the device's `as_tensor` takes
Scratch = Allocator | Tensor | None

NO_OPTIONS: Mapping[str, Any] = MappingProxyType({})
_OPTION_NAMES = "out", "stream", "scratch", "algorithm"


class Options(TypedDict, total=False):
    """The keywords of every operation."""

    out: Any  # where the result goes (a tuple for several); None allocates
    stream: Stream | None  # None is the device's default stream
    scratch: Scratch  # an allocator, or a buffer, for the call's scratch
    algorithm: str | None  # the name of a runner, to pin it


def parse_options(method: str, options: Mapping[str, Any]) -> tuple[Any, ...]:
    """The values of `out`, `stream`, `scratch` and `algorithm`. Any other is a `TypeError`."""
    for name in options:
        if name not in _OPTION_NAMES:
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}")
    get = options.get
    return get("out"), get("stream"), get("scratch"), get("algorithm")


class Methods:
    """Each method returns `run_operation(...)` as it is, so that any interpreter can serve it."""

    def run_operation(
        self,
        operation: Operation[Result],
        inputs: Sequence[Operand],
        settings: tuple[Any, ...] = (),
        values: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] = NO_OPTIONS,
    ) -> Result:
        """Interprets a packed call. A backend launches it, and a `Describer` gives its problem."""
        raise NotImplementedError
