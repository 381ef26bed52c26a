"""Copies and fills in host memory, so that lowerings work for any backend on the host."""

from collections.abc import Iterator

import numpy

from dnnbackend.ops.features import WITH_ANY_TYPE
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.tensor import FillProblem, TransformProblem
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.runtime.dtypes import accumulator, ignoring_float_errors, store

NAME = "host_copy"


def _transform(call: Call) -> None:
    x, y = numpy.asarray(call.x), numpy.asarray(call.y)
    if call.scale == 1:
        store(y, x)
    else:
        dtype = accumulator(x.dtype, y.dtype)
        store(y, ignoring_float_errors(lambda: numpy.multiply(x, call.scale, dtype=dtype)))


def _fill(call: Call) -> None:
    store(numpy.asarray(call.y), numpy.asarray(call.value))


def host_copy_runners(problem: Problem, name: str = NAME) -> Iterator[Runner]:
    if isinstance(problem, TransformProblem | FillProblem):
        launch = _fill if isinstance(problem, FillProblem) else _transform
        yield Runner(name, launch, handles=WITH_ANY_TYPE, deterministic=True)
