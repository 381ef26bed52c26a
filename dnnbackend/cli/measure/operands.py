"""A job's tensors on the device."""

from typing import Any, Self

import numpy

from dnnbackend.cli.measure.verifying import Trial
from dnnbackend.conformance.fenced import POISON
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.tensor import Tensor


class Operands(dict[str, Tensor]):
    """A problem's tensors by name, in a plan's order. They live for the `with` block."""

    def __init__(self, problem: Problem, device: Device) -> None:
        super().__init__()
        self._problem, self._device = problem, device

    def __enter__(self) -> Self:
        self.update({name: self._device.empty(s) for name, s in self._problem.operands.items()})
        return self

    def __exit__(self, *error: Any) -> None:
        self.clear()

    def fill(self, trial: Trial) -> None:
        for name, tensor in self.items():
            self._upload(tensor, trial.input(name))

    def _upload(self, tensor: Tensor, values: Array | None) -> None:
        """Uploads values with the tensor's strides, which are never negative in a command."""
        spec, stream = tensor.spec, self._device.default_stream
        # Poison the buffer, so that an element that a kernel fails to write fails verification.
        raw = numpy.full(spec.extent[1], POISON, numpy.uint8)
        if values is not None:
            strides = [step * spec.dtype.itemsize for step in spec.strides]
            numpy.ndarray(spec.shape, spec.dtype, raw.data, 0, strides)[...] = values
        self._device.raw_upload(tensor.pointer, raw.ctypes.data, raw.nbytes, stream.handle)
        stream.synchronize()
