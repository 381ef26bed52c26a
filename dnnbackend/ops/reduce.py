"""Sums, means, maxima and minima over any axes."""

import math
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Unpack

import attrs

from dnnbackend.arguments import as_axes, as_choice, as_flag, hashable
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, ImageProblem, check_operand, required
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor

ReducedAxes = int | Sequence[int] | None


class ReduceOperation(StrEnum):
    """What `reduce` takes of the elements."""

    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ReduceProblem(ImageProblem):
    """`axes` is sorted, and never negative. `y` and `dy` lack them, unless `keepdims`."""

    FAMILY = "reduce"

    x: TensorSpec
    y: TensorSpec
    dy: TensorSpec | None = None
    dx: TensorSpec | None = None
    operation: ReduceOperation
    axes: tuple[int, ...]
    keepdims: bool = False

    @property
    def empty_result(self) -> float:
        return math.nan if self.operation == ReduceOperation.MEAN else 0.0

    @property
    def count(self) -> int:
        """The number of elements behind each result."""
        return math.prod(self.x.shape[axis] for axis in self.axes)

    @property
    def kept_shape(self) -> Shape:
        """The shape in which `y` broadcasts over `x`."""
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.x.shape))

    @property
    def selects(self) -> bool:
        """Whether each result is one of the elements."""
        return self.operation in (ReduceOperation.MAX, ReduceOperation.MIN)

    def independent_axes(self) -> Iterator[Axis]:
        kept = [axis for axis in range(self.x.rank) if axis not in self.axes]
        for place, axis in enumerate(kept):
            in_y = axis if self.keepdims else place
            positions = {name: axis if name in ("x", "dx") else in_y for name in self.operands}
            yield Axis(self.x.shape[axis], positions)

    @property
    def flops(self) -> int:
        return self.x.size


def reduce(
    x: TensorSpec | None, operation: ReduceOperation | str, axes: ReducedAxes, keepdims: bool
) -> ReduceProblem:
    operation = as_choice("operation", operation, ReduceOperation)
    x, keepdims = required("x", x), as_flag("keepdims", keepdims)
    reduced = range(x.rank) if axes is None else as_axes("axes", axes, "x", x.shape)
    if keepdims:
        y = x.like([1 if axis in reduced else size for axis, size in enumerate(x.shape)])
    else:
        y = TensorSpec([size for axis, size in enumerate(x.shape) if axis not in reduced], x.dtype)
    problem = ReduceProblem(
        x=x, y=y, operation=operation, axes=tuple(sorted(reduced)), keepdims=keepdims
    )
    if problem.selects and not problem.count:
        raise InvalidArgumentError(
            f"axes {problem.axes} of x {x.shape} hold no elements, so they have no {operation}"
        )
    return problem


def reduce_backward(
    x: TensorSpec | None,
    y: TensorSpec | None,
    dy: TensorSpec | None,
    operation: ReduceOperation | str,
    axes: ReducedAxes,
    keepdims: bool,
) -> ReduceProblem:
    forward = reduce(x, operation, axes, keepdims)
    y = check_operand("y", y, forward.y.shape, forward.dtype)
    dy = check_operand("dy", dy, y.shape, y.dtype)
    return attrs.evolve(forward, kind="backward", y=y, dy=dy, dx=forward.x.like())


class ReduceMethods(Methods):
    def reduce(
        self,
        operation: ReduceOperation | str,
        x: Operand,
        axes: ReducedAxes = None,
        *,
        keepdims: bool = False,
        **options: Unpack[Options],
    ) -> Tensor:
        """The sum, mean, maximum or minimum over some axes.

        Args:
            operation: "sum", "mean", "max" or "min".
            x: A float tensor.
            axes: One axis or several; by default all. A negative one counts from the end.
            keepdims: Whether the result keeps those axes, with size 1.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, in the type of `x`. The sum of no elements is 0, and their mean is NaN.

        Raises:
            InvalidArgumentError: An axis is out of range or repeated, or a maximum or minimum is
                over no elements.
            UnsupportedError: This backend cannot run the call.
        """
        settings = operation, hashable("axes", axes, None), keepdims
        return self.run_operation(REDUCE, (x,), settings, None, options)

    def reduce_backward(
        self,
        operation: ReduceOperation | str,
        x: Operand,
        y: Operand,
        dy: Operand,
        axes: ReducedAxes = None,
        *,
        keepdims: bool = False,
        **options: Unpack[Options],
    ) -> Tensor:
        """The gradient of `reduce`. Elements that tie for a maximum or minimum share it equally.

        Args:
            operation: The forward pass's.
            x: Its input.
            y: Its result.
            dy: The gradient of `y`.
            axes: The forward pass's.
            keepdims: Likewise.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, in the shape, type and layout of `x`.

        Raises:
            InvalidArgumentError: The shapes do not fit each other or `axes`.
            UnsupportedError: This backend cannot run the call.
        """
        settings = operation, hashable("axes", axes, None), keepdims
        return self.run_operation(REDUCE_BACKWARD, (x, y, dy), settings, None, options)


REDUCE = register_operation(
    Operation("reduce", ReduceProblem, reduce, ReduceMethods.reduce, inputs="x", outputs="y")
)
REDUCE_BACKWARD = register_operation(
    Operation(
        "reduce_backward",
        ReduceProblem,
        reduce_backward,
        ReduceMethods.reduce_backward,
        inputs="x y dy",
        outputs="dx",
        kinds="backward",
    )
)
