"""A fully connected layer, with the steps that usually follow its product."""

import math
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple, Unpack

import attrs

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.activation import IDENTITY, Activation, ActivationLike, as_activation
from dnnbackend.ops.features import Feature
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, Problem, check_operand, required, sample_axis
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor

WEIGHT_OPERANDS = "w", "bias", "dw", "dbias"


class LayerResult(NamedTuple):
    y: Tensor
    reserve: Tensor | None  # the activation's input; without an activation there is none


class LinearGradients(NamedTuple):
    dx: Tensor
    dw: Tensor
    dbias: Tensor | None
    dside: Tensor | None


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class LinearProblem(Problem):
    """`y = activation(total)`, where `total = x @ w.T + bias + side_input`.

    `total` is the reserve: an output of the kind `training`, and an optional input of `backward`.
    """

    FAMILY = "linear"
    FIELDS: ClassVar[Mapping[str, str]] = {"dy": "y"}

    x: TensorSpec
    w: TensorSpec
    y: TensorSpec
    bias: TensorSpec | None = None
    side_input: TensorSpec | None = None
    total: TensorSpec | None = None
    dx: TensorSpec | None = None
    dw: TensorSpec | None = None
    dbias: TensorSpec | None = None
    dside: TensorSpec | None = None
    activation: Activation = IDENTITY

    empty_result = 0.0

    @property
    def is_empty(self) -> bool:
        return not self.y.size  # without input features there is still the bias

    @property
    def rows(self) -> int:
        """The number of vectors in `x`."""
        return math.prod(self.x.shape[:-1])

    def independent_axes(self) -> Iterable[Axis]:
        return (sample_axis(self, axis, WEIGHT_OPERANDS) for axis in range(self.x.rank - 1))

    def own_features(self) -> Mapping[str, bool]:
        return {
            Feature.BIAS: self.bias is not None,
            Feature.SIDE_INPUT: self.side_input is not None,
            Feature.ACTIVATION: bool(self.activation),
            **self.activation.mode_feature(),
        }

    @property
    def flops(self) -> int:
        return (4 if self.kind == "backward" else 2) * self.y.size * self.w.shape[1]


def linear(
    x: TensorSpec | None,
    w: TensorSpec | None,
    bias: TensorSpec | None,
    side_input: TensorSpec | None,
    activation: ActivationLike,
) -> LinearProblem:
    x = required("x", x)
    w = required("w", w, [x.dtype])
    if w.rank != 2 or x.shape[-1:] != w.shape[1:]:
        raise InvalidArgumentError(
            f"x must be (..., in) and w (out, in), not {x.shape} and {w.shape}"
        )
    y = TensorSpec((*x.shape[:-1], w.shape[0]), x.dtype)
    if bias is not None:
        check_operand("bias", bias, w.shape[:1], x.dtype)
    if side_input is not None:
        check_operand("side_input", side_input, y.shape, x.dtype)
    return LinearProblem(
        x=x, w=w, y=y, bias=bias, side_input=side_input, activation=as_activation(activation)
    )


def linear_training(
    x: TensorSpec | None,
    w: TensorSpec | None,
    bias: TensorSpec | None,
    side_input: TensorSpec | None,
    activation: ActivationLike,
) -> LinearProblem:
    forward = linear(x, w, bias, side_input, activation)
    return attrs.evolve(forward, kind="training", total=forward.y if forward.activation else None)


def check_total(reserve: TensorSpec | None, y: TensorSpec, activation: Activation) -> None:
    """Checks the reserve of a `LayerResult`, where it is given to a backward pass."""
    if reserve is not None:
        if not activation:
            raise InvalidArgumentError("reserve is given, but without an activation there is none")
        check_operand("reserve", reserve, y.shape, y.dtype)


def linear_backward(
    x: TensorSpec | None,
    w: TensorSpec | None,
    dy: TensorSpec | None,
    bias: TensorSpec | None,
    side_input: TensorSpec | None,
    reserve: TensorSpec | None,
    activation: ActivationLike,
) -> LinearProblem:
    forward = linear(x, w, bias, side_input, activation)
    y = forward.y
    check_total(reserve, y, forward.activation)
    return attrs.evolve(
        forward,
        kind="backward",
        total=reserve,
        y=check_operand("dy", dy, y.shape, y.dtype),
        dx=TensorSpec(forward.x.shape, y.dtype),
        dw=TensorSpec(forward.w.shape, y.dtype),
        dbias=bias and TensorSpec(bias.shape, y.dtype),
        dside=side_input and y,
    )


class LinearMethods(Methods):
    def linear(
        self,
        x: Operand,
        w: Operand,
        *,
        bias: Operand = None,
        side_input: Operand = None,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """`activation(x @ w.T + bias + side_input)`. Each step after the product is optional.

        Args:
            x: `(..., in)`.
            w: `(out, in)`, in the same float type.
            bias: `(out,)`.
            side_input: A tensor like the result, such as a residual. It may also be `out`.
            activation: An `Activation`, the name of its mode, or None.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(..., out)`, row-major.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(LINEAR, (x, w, bias, side_input), (activation,), None, options)

    def linear_training(
        self,
        x: Operand,
        w: Operand,
        *,
        bias: Operand = None,
        side_input: Operand = None,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> LayerResult:
        """`linear`, which also keeps the activation's input for `linear_backward`.

        Args:
            x: `(..., in)`.
            w: `(out, in)`, in the same float type.
            bias: `(out,)`.
            side_input: A tensor like the result, such as a residual.
            activation: An `Activation`, the name of its mode, or None.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y` and `reserve`, which is None without an activation.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other.
            UnsupportedError: This backend cannot run the call.
        """
        inputs = x, w, bias, side_input
        return self.run_operation(LINEAR_TRAINING, inputs, (activation,), None, options)

    def linear_backward(
        self,
        x: Operand,
        w: Operand,
        dy: Operand,
        *,
        bias: Operand = None,
        side_input: Operand = None,
        activation: ActivationLike = None,
        reserve: Operand = None,
        **options: Unpack[Options],
    ) -> LinearGradients:
        """The gradients of `linear`.

        Args:
            x: The forward pass's input.
            w: Its weights.
            dy: The gradient of its result.
            bias: The forward pass's.
            side_input: Likewise.
            activation: Likewise.
            reserve: From `linear_training`. Without it, an activation costs one more product.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, `dw`, `dbias` and `dside`. An operand that is not given has None for its gradient.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other.
            UnsupportedError: This backend cannot run the call.
        """
        inputs = x, w, dy, bias, side_input, reserve
        return self.run_operation(LINEAR_BACKWARD, inputs, (activation,), None, options)


LINEAR = register_operation(
    Operation(
        "linear",
        LinearProblem,
        linear,
        LinearMethods.linear,
        inputs="x w bias side_input",
        outputs="y",
        reusable="side_input",
    )
)
LINEAR_TRAINING = register_operation(
    Operation(
        "linear_training",
        LinearProblem,
        linear_training,
        LinearMethods.linear_training,
        inputs="x w bias side_input",
        outputs="y total",
        result=LayerResult,
        kinds="training",
    )
)
LINEAR_BACKWARD = register_operation(
    Operation(
        "linear_backward",
        LinearProblem,
        linear_backward,
        LinearMethods.linear_backward,
        inputs="x w dy bias side_input total",
        outputs="dx dw dbias dside",
        result=LinearGradients,
        kinds="backward",
    )
)
