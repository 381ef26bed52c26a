"""Adds an operation to dnnbackend from outside: the cumulative sum along one axis."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Unpack

import attrs
import numpy as np

import dnnbackend as dnn
from dnnbackend import extend

# The operation


@attrs.frozen(kw_only=True, slots=False)
class CumsumProblem(dnn.Problem):
    FAMILY = "cumsum"  # so a backend's hook is `cumsum_runners`

    x: dnn.TensorSpec
    y: dnn.TensorSpec
    axis: int
    reverse: bool = False

    empty_result = 0.0

    def independent_axes(self) -> Iterator[extend.Axis]:
        for axis, size in enumerate(self.x.shape):
            if axis != self.axis:
                yield extend.Axis(size, {"x": axis, "y": axis})

    def own_features(self) -> dict[str, bool]:
        return {"reverse": self.reverse}


def describe_cumsum(x: dnn.TensorSpec | None, axis: int, reverse: bool) -> CumsumProblem:
    x = extend.required("x", x)
    if type(axis) is not int or not -x.rank <= axis < x.rank:
        raise dnn.InvalidArgumentError(f"axis must be an axis of x {x.shape}, not {axis!r}")
    if type(reverse) is not bool:
        raise dnn.InvalidArgumentError(f"reverse must be True or False, not {reverse!r}")
    y = dnn.TensorSpec(x.shape, x.dtype)
    return CumsumProblem(x=x, y=y, axis=axis % x.rank, reverse=reverse)


def cumsum(
    support: dnn.DnnSupport,
    x: Any,
    axis: int = -1,
    *,
    reverse: bool = False,
    **options: Unpack[extend.Options],
) -> dnn.Tensor:
    """The sum of each element and those before it along `axis`, or with `reverse`, after it."""
    return support.run_operation(CUMSUM, (x,), (axis, reverse), options=options)


CUMSUM = extend.register_operation(
    extend.Operation(
        "cumsum",
        CumsumProblem,
        describe_cumsum,
        cumsum,
        inputs="x",
        outputs="y",
        features="reverse",
    )
)

# Its formula, which is the oracle and runs on the reference backend


@extend.register_formula(CUMSUM)
def formula(problem: CumsumProblem, given: SimpleNamespace) -> dict[str, Any]:
    flipped = (problem.axis,) if problem.reverse else ()
    return {"y": np.flip(np.flip(given.x, flipped).cumsum(problem.axis), flipped)}


# A lowering, which runs on any backend that can copy and add


def by_doubling(problem: CumsumProblem, recipe: extend.Recipe) -> bool:
    """Hillis and Steele's scan: adds the element 1, 2, 4, ... places before to each one."""

    def along(slot: extend.Slot, part: slice) -> extend.Slot:
        return slot[(*[slice(None)] * problem.axis, part)]

    direction = slice(None, None, -1 if problem.reverse else 1)
    wide = dnn.TensorSpec(problem.x.shape, "float64" if problem.dtype == "float64" else "float32")
    sums, spare = recipe.temporary(wide), recipe.temporary(wide)
    recipe.copy(along(recipe["x"], direction), sums)
    distance = 1
    while distance < problem.x.shape[problem.axis]:
        head, tail, earlier = slice(distance), slice(distance, None), slice(-distance)
        recipe.copy(along(sums, head), along(spare, head))
        recipe.elementwise("add", along(sums, tail), along(sums, earlier), along(spare, tail))
        sums, spare, distance = spare, sums, 2 * distance
    recipe.copy(sums, along(recipe["y"], direction))
    return True


extend.register_lowering(
    extend.Lowering("cumsum_by_doubling", CumsumProblem, by_doubling, {*dnn.Feature, "reverse"})
)
