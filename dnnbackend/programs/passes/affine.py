"""Writes the steps that compute the terms of a map `x * gain + shift` of each channel."""

import operator
from collections.abc import Mapping
from typing import NamedTuple, Self

from dnnbackend.planning.lowerings.writer import StepWriter
from dnnbackend.planning.steps import Slot
from dnnbackend.programs.views import dense_like
from dnnbackend.runtime.dtypes import DType, accumulator

Term = Slot | float

_ON_NUMBERS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}


def converted(writer: StepWriter, x: Slot, dtype: DType) -> Slot:
    return x if x.dtype == dtype else writer.copy(x, writer.temporary(dense_like(x.spec, dtype)))


def widened(writer: StepWriter, x: Slot) -> Slot:
    return converted(writer, x, accumulator(x.dtype))


def computed(writer: StepWriter, operation: str, a: Term, b: Term) -> Term:
    """The result is like the first slot, but wide. A step that would change nothing is left out."""
    if not isinstance(b, Slot):
        if not isinstance(a, Slot):
            return float(_ON_NUMBERS[operation](a, b))
        if b == (operation in ("multiply", "divide")):
            return a
    elif (operation, a) in (("add", 0), ("multiply", 1)):
        return b
    elif a == 0 and operation != "subtract":
        return 0.0
    a, b = (widened(writer, each) if isinstance(each, Slot) else each for each in (a, b))
    first = a if isinstance(a, Slot) else b
    assert isinstance(first, Slot)
    return writer.elementwise(operation, a, b, writer.temporary(dense_like(first.spec)))


class Affine(NamedTuple):
    gain: Term = 1.0
    shift: Term = 0.0

    def then(self, writer: StepWriter, operation: str, operand: Term) -> Self:
        """This map, and then `operation(its result, operand)`."""
        shift = computed(writer, operation, self.shift, operand)
        if operation in ("add", "subtract"):
            return self._replace(shift=shift)
        return self._replace(gain=computed(writer, operation, self.gain, operand), shift=shift)

    def normalised(self, writer: StepWriter, norm: Mapping[str, Slot], epsilon: float) -> Self:
        """This map, and then a batch norm with these `NORM_OPERANDS`."""
        variance = computed(writer, "add", norm["variance"], epsilon)
        assert isinstance(variance, Slot)
        deviation = writer.activate(variance, writer.temporary(dense_like(variance.spec)), "sqrt")
        gain = computed(writer, "divide", norm["scale"], deviation)
        centred = self.then(writer, "subtract", norm["mean"])
        return centred.then(writer, "multiply", gain).then(writer, "add", norm["offset"])
