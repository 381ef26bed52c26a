"""Device tensors between guard bytes, to catch stray writes and elements left unwritten."""

import numpy

from dnnbackend.runtime.device import Device
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor, array_at

_GUARD_BYTES = 1024
POISON = 0xFF  # NaN in every float type


class Fenced:
    """A tensor whose guard bytes and gaps hold `POISON`. So do its elements, without `values`.

    `values` are uploaded on `stream`, so work that fails to wait for it may still read poison.
    """

    def __init__(
        self,
        device: Device,
        spec: TensorSpec,
        values: Array | None = None,
        stream: Stream | None = None,
    ) -> None:
        low, high = spec.extent
        self._spec = spec
        self._start = _GUARD_BYTES - low // _GUARD_BYTES * _GUARD_BYTES
        self._start += 0 if spec.aligned else spec.dtype.itemsize
        self._before = numpy.full(self._start + high + _GUARD_BYTES, POISON, numpy.uint8)
        self._block = device.to_device(self._before)
        self._stream = device.resolve_stream(stream)
        self.tensor = Tensor(self._block.memory, spec, self._block.pointer + self._start)
        if values is not None:
            self.write(values)

    def write(self, values: Array) -> None:
        """Enqueues an upload. Any earlier one must be complete."""
        self._elements(self._before)[...] = values
        self._block.memory.before_write(self._stream)
        source = self._before.ctypes.data, self._before.nbytes
        self._stream.device.raw_upload(self._block.pointer, *source, self._stream.handle)

    def _elements(self, block: Array) -> Array:
        return array_at(block.ctypes.data + self._start, self._spec, block)

    def is_unchanged(self, but_for: int = 0) -> bool:
        """Ignores the first `but_for` bytes of the tensor."""
        block, free = self._block.numpy(), slice(self._start, self._start + but_for)
        block[free] = self._before[free]
        return block.tobytes() == self._before.tobytes()

    def read(self) -> tuple[Array, bool]:
        """The elements, and whether everything around them is as it was."""
        block = self._block.numpy()
        values = self._elements(block).copy()
        self._elements(block)[...] = self._elements(self._before)
        return values, block.tobytes() == self._before.tobytes()
