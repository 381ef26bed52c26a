"""Elementwise arithmetic, and copies between layouts."""

from collections.abc import Iterator

from dnnbackend import Feature, Runner, UnsupportedError
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.enums import Algorithm, Arg
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule, dense
from dnnbackend.ops.tensor import ElementwiseProblem, TransformProblem

# oneDNN's minimum and maximum lose a NaN in their first operand.
_OPERATIONS = {
    "add": Algorithm.BINARY_ADD,
    "multiply": Algorithm.BINARY_MUL,
    "subtract": Algorithm.BINARY_SUB,
    "divide": Algorithm.BINARY_DIV,
}


def _elementwise(schedule: Schedule, problem: ElementwiseProblem) -> None:
    y = schedule["y"]
    a, b = (schedule[name].broadcast_to(y.shape) for name in "ab")
    a, b = (x[tuple(slice(None if step else 1) for step in x.strides)] for x in (a, b))
    if a.shape != y.shape and problem.operation in ("add", "multiply"):
        a, b = b, a
    if a.shape != y.shape or problem.operation not in _OPERATIONS:
        raise UnsupportedError("oneDNN has no fast and exact kernel for it")
    result = dense(y)
    formats = result, result if b.shape == y.shape else dense(b), result
    description = schedule.describe("binary", _OPERATIONS[problem.operation], *formats)
    schedule.run(description, {Arg.SRC: a, Arg.SRC_1: b}, {Arg.DST: y})


def elementwise_runners(library: OneDnn, problem: ElementwiseProblem) -> Iterator[Runner]:
    handles = ANY_STRIDES | {Feature.BROADCAST, Feature.IN_PLACE, "subtract", "divide"}
    return offer(library, "onednn", problem, _elementwise, handles)


def _copy(schedule: Schedule, problem: TransformProblem) -> None:
    x, y = schedule["x"], schedule["y"]
    schedule.run(schedule.describe("reorder", x, y), {Arg.SRC: x}, {Arg.DST: y})


def transform_runners(library: OneDnn, problem: TransformProblem) -> Iterator[Runner]:
    """Other types would pass through float32, which changes subnormals and large integers."""
    if problem.x.dtype == problem.y.dtype == "float32":
        yield from offer(library, "onednn", problem, _copy, ANY_STRIDES)
