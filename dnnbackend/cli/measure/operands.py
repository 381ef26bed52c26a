"""A job's tensors on the device."""

from typing import Any, Self

import numpy

from dnnbackend.cli.measure.verifying import Question
from dnnbackend.conformance.fenced import POISON
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.tensor import Tensor


class Operands(dict[str, Tensor]):
    """By name, in the order that a plan takes them."""

    def __init__(self, problem: Problem, device: Device) -> None:
        super().__init__()
        self._problem, self._device = problem, device

    def __enter__(self) -> Self:
        self.update({name: self._device.empty(s) for name, s in self._problem.operands.items()})
        return self

    def __exit__(self, *error: Any) -> None:
        self.clear()

    def fill(self, question: Question) -> None:
        for name, tensor in self.items():
            self._upload(tensor, question.input(name))

    def _upload(self, tensor: Tensor, values: Array | None) -> None:
        """Keeps the tensor's own strides, which a command never makes negative."""
        spec, stream = tensor.spec, self._device.default_stream
        raw = numpy.full(spec.extent[1], POISON, numpy.uint8)  # so what stays unwritten is wrong
        if values is not None:
            strides = [step * spec.dtype.itemsize for step in spec.strides]
            numpy.ndarray(spec.shape, spec.dtype, raw.data, 0, strides)[...] = values
        self._device.raw_upload(tensor.pointer, raw.ctypes.data, raw.nbytes, stream.handle)
        stream.synchronize()
