"""What all of the reference's runners share."""

import math
from typing import Any

import numpy

from dnnbackend.errors import OutOfMemoryError
from dnnbackend.ops.activation import WITH_ANY_ACTIVATION
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.reference.formulas.registry import evaluator
from dnnbackend.runtime.dtypes import DType, ignoring_float_errors, store, uint8

# NumPy copies rows that are shorter than its buffer before it broadcasts along them, so a buffer
# smaller than the default 8,192 is faster.
_BUFFER_ELEMENTS = 1024


def host_runner(name: str, compute: Launch, **declared: Any) -> Runner:
    """By default it is deterministic, and handles all of `Feature` and every activation."""

    def with_small_buffer(call: Call) -> None:
        numpy.setbufsize(_BUFFER_ELEMENTS)  # local to the context that ignores float errors
        compute(call)

    def launch(call: Call) -> None:
        try:
            ignoring_float_errors(lambda: with_small_buffer(call))
        except OutOfMemoryError:
            raise
        except MemoryError as error:  # NumPy's own subclass has the shape and type
            count, dtype = math.prod(getattr(error, "shape", (0,))), getattr(error, "dtype", uint8)
            raise OutOfMemoryError(count * dtype.itemsize, "the host") from None

    declared.setdefault("handles", WITH_ANY_ACTIVATION)
    declared.setdefault("deterministic", True)
    return Runner(name, launch, **declared)


def formula(problem: Problem, dtype: DType) -> Launch:
    """Evaluates the whole problem at once."""
    evaluate = evaluator(problem, dtype)

    def launch(call: Call) -> None:
        for output, values in evaluate(vars(call)).items():
            store(numpy.asarray(getattr(call, output)), values)

    return launch
