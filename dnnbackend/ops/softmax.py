"""Softmax along one axis."""

from collections.abc import Iterator, Mapping
from typing import Unpack

import attrs

from dnnbackend.arguments import as_axis, as_flag
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, ImageProblem, check_operand, required
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor

LOG_SOFTMAX = "log_softmax"


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class SoftmaxProblem(ImageProblem):
    """`axis` is never negative. The backward pass has no `x`."""

    FAMILY = "softmax"

    x: TensorSpec | None = None
    y: TensorSpec
    dy: TensorSpec | None = None
    dx: TensorSpec | None = None
    axis: int
    log: bool = False

    empty_result = 0.0  # never used: an empty input has an empty output

    def independent_axes(self) -> Iterator[Axis]:
        for axis, size in enumerate(self.y.shape):
            if axis != self.axis:
                yield Axis(size, dict.fromkeys(self.operands, axis))

    def own_features(self) -> Mapping[str, bool]:
        return {LOG_SOFTMAX: self.log}


def softmax(x: TensorSpec | None, axis: int, log: bool) -> SoftmaxProblem:
    x = required("x", x)
    axis = as_axis("axis", axis, "x", x.shape)
    return SoftmaxProblem(x=x, y=x.like(), axis=axis, log=as_flag("log", log))


def softmax_backward(
    y: TensorSpec | None, dy: TensorSpec | None, axis: int, log: bool
) -> SoftmaxProblem:
    y = required("y", y)
    dy = check_operand("dy", dy, y.shape, y.dtype)
    axis, log = as_axis("axis", axis, "y", y.shape), as_flag("log", log)
    return SoftmaxProblem(kind="backward", y=y, dy=dy, dx=dy.like(), axis=axis, log=log)


class SoftmaxMethods(Methods):
    def softmax(
        self, x: Operand, axis: int = -1, *, log: bool = False, **options: Unpack[Options]
    ) -> Tensor:
        """`exp(x)` over its sum along an axis. It is stable for any finite input.

        Args:
            x: A float tensor. It may also be `out`.
            axis: A negative one counts from the end.
            log: Whether to give the logarithm of the result.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, in the shape, type and layout of `x`. A row of only -inf gives NaN.

        Raises:
            InvalidArgumentError: `axis` is out of range, or `x` is not a float tensor.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(SOFTMAX, (x,), (axis, log), None, options)

    def softmax_backward(
        self,
        y: Operand,
        dy: Operand,
        axis: int = -1,
        *,
        log: bool = False,
        **options: Unpack[Options],
    ) -> Tensor:
        """The gradient of `softmax`.

        Args:
            y: The forward pass's result. It may also be `out`.
            dy: The gradient of `y`. It may also be `out`.
            axis: The forward pass's.
            log: Likewise.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, in the shape, type and layout of `dy`.

        Raises:
            InvalidArgumentError: `axis` is out of range, or the tensors differ in shape or type.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(SOFTMAX_BACKWARD, (y, dy), (axis, log), None, options)


SOFTMAX = register_operation(
    Operation(
        "softmax",
        SoftmaxProblem,
        softmax,
        SoftmaxMethods.softmax,
        inputs="x",
        outputs="y",
        reusable="x",
        features=LOG_SOFTMAX,
    )
)
SOFTMAX_BACKWARD = register_operation(
    Operation(
        "softmax_backward",
        SoftmaxProblem,
        softmax_backward,
        SoftmaxMethods.softmax_backward,
        inputs="y dy",
        outputs="dx",
        kinds="backward",
        reusable="y dy",
        features=LOG_SOFTMAX,
    )
)
