"""Activation functions."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Unpack

import attrs

from dnnbackend.arguments import as_choice, as_finite
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.features import BASE_FEATURES
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import PointwiseProblem, check_operand, required
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor


class ActivationMode(StrEnum):
    """The activation functions. docs/operations.md has their formulas."""

    IDENTITY = "identity"
    SIGMOID = "sigmoid"
    TANH = "tanh"  # beta * tanh(alpha * x)
    RELU = "relu"
    RELU6 = "relu6"
    CLIPPED_RELU = "clipped_relu"  # x clipped to [0, alpha]
    BAND_PASS = "band_pass"  # x clipped to [-alpha, alpha]
    LEAKY_RELU = "leaky_relu"  # alpha * x below 0
    ELU = "elu"  # alpha * (exp(x) - 1) below 0
    SOFTPLUS = "softplus"
    ABS = "abs"
    POWER = "power"  # (alpha + beta * x) ** gamma
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    SILU = "silu"
    HARD_SIGMOID = "hard_sigmoid"
    HARD_SWISH = "hard_swish"
    MISH = "mish"
    EXP = "exp"
    LOG = "log"
    SQRT = "sqrt"


# This list is closed. Any further mode is a feature of the problems that use it, so that it never
# reaches a runner that was written before it.
_BASE_MODES = frozenset(
    {"identity", "sigmoid", "tanh", "relu", "relu6", "clipped_relu", "band_pass"}
    | {"leaky_relu", "elu", "softplus", "abs", "power"}
)
MODE_FEATURES: frozenset[str] = frozenset(ActivationMode) - _BASE_MODES
# The `handles` of code that leaves activations to our kernels or formulas, which have them all.
WITH_ANY_ACTIVATION = BASE_FEATURES | MODE_FEATURES

_PARAMETERS: dict[str, dict[str, float]] = {
    ActivationMode.TANH: {"alpha": 1.0, "beta": 1.0},
    ActivationMode.CLIPPED_RELU: {"alpha": 6.0},
    ActivationMode.BAND_PASS: {"alpha": 1.0},
    ActivationMode.LEAKY_RELU: {"alpha": 0.01},
    ActivationMode.ELU: {"alpha": 1.0},
    ActivationMode.POWER: {"alpha": 0.0, "beta": 1.0, "gamma": 1.0},
}


@attrs.frozen(init=False, repr=False)
class Activation:
    """An activation function with its parameters. Those that the mode does not use are 0.

    Args:
        mode: An `ActivationMode`, or its name.
        alpha: The limit of `clipped_relu` (by default 6) and `band_pass` (1), or the factor below
            zero of `leaky_relu` (0.01) and `elu` (1).
        beta: With `alpha`, `tanh` is `beta * tanh(alpha * x)`. Both default to 1.
        gamma: `power` is `(alpha + beta * x) ** gamma`, by default with 0, 1 and 1.

    Raises:
        InvalidArgumentError: The mode is unknown, or does not take a parameter that is given.
    """

    mode: ActivationMode
    alpha: float
    beta: float
    gamma: float

    def __init__(
        self,
        mode: ActivationMode | str,
        alpha: float | None = None,
        beta: float | None = None,
        gamma: float | None = None,
    ) -> None:
        mode = as_choice("activation", mode, ActivationMode)
        defaults, values = _PARAMETERS.get(mode, {}), []
        for name, given in ("alpha", alpha), ("beta", beta), ("gamma", gamma):
            values.append(defaults.get(name, 0.0) if given is None else as_finite(name, given))
            if values[-1] and name not in defaults:
                raise InvalidArgumentError(f"activation {mode} takes no {name}")
        if mode in (ActivationMode.CLIPPED_RELU, ActivationMode.BAND_PASS):
            as_finite(f"alpha of {mode}", values[0], 0)
        self.__attrs_init__(mode, *values)

    def mode_feature(self) -> dict[str, bool]:
        """For the `own_features` of any problem that takes an activation."""
        return {self.mode: self.mode in MODE_FEATURES}

    def __bool__(self) -> bool:
        """False for the identity."""
        return self.mode != ActivationMode.IDENTITY

    def __repr__(self) -> str:
        used = "".join(f", {name}={getattr(self, name)}" for name in _PARAMETERS.get(self.mode, {}))
        return f"Activation('{self.mode}'{used})"


ActivationLike = Activation | ActivationMode | str | None
IDENTITY = Activation("identity")


def as_activation(value: ActivationLike) -> Activation:
    if value is None:
        return IDENTITY
    return value if isinstance(value, Activation) else Activation(value)


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ActivationProblem(PointwiseProblem):
    FAMILY = "activation"

    x: TensorSpec
    y: TensorSpec
    dy: TensorSpec | None = None
    dx: TensorSpec | None = None
    activation: Activation

    def own_features(self) -> Mapping[str, bool]:
        return self.activation.mode_feature()


def activate(x: TensorSpec | None, activation: ActivationLike) -> ActivationProblem:
    x = required("x", x)
    return ActivationProblem(x=x, y=x.like(), activation=as_activation(activation))


def activate_backward(
    x: TensorSpec | None, y: TensorSpec | None, dy: TensorSpec | None, activation: ActivationLike
) -> ActivationProblem:
    x = required("x", x)
    y, dy = check_operand("y", y, x.shape, x.dtype), check_operand("dy", dy, x.shape, x.dtype)
    activation = as_activation(activation)
    return ActivationProblem(kind="backward", x=x, y=y, dy=dy, dx=dy.like(), activation=activation)


class ActivationMethods(Methods):
    def activate(
        self, x: Operand, activation: ActivationLike, **options: Unpack[Options]
    ) -> Tensor:
        """Applies an activation function to each element.

        Args:
            x: A float tensor of any shape. It may also be `out`.
            activation: An `Activation`, or the name of its mode.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, in the shape, type and layout of `x`.

        Raises:
            InvalidArgumentError: The activation is unknown, or `x` is not a float tensor.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(ACTIVATE, (x,), (activation,), None, options)

    def activate_backward(
        self,
        x: Operand,
        y: Operand,
        dy: Operand,
        activation: ActivationLike,
        **options: Unpack[Options],
    ) -> Tensor:
        """The gradient of `activate`.

        Args:
            x: The forward pass's input.
            y: Its result. For "gelu" and the modes after it, its values are not read.
            dy: The gradient of `y`.
            activation: An `Activation`, or the name of its mode.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`: `dy` times the function's slope at `x`.

        Raises:
            InvalidArgumentError: The tensors differ in shape or type.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(ACTIVATE_BACKWARD, (x, y, dy), (activation,), None, options)


ACTIVATE = register_operation(
    Operation(
        "activate",
        ActivationProblem,
        activate,
        ActivationMethods.activate,
        inputs="x",
        outputs="y",
        reusable="x",
        features=MODE_FEATURES,
    )
)
ACTIVATE_BACKWARD = register_operation(
    Operation(
        "activate_backward",
        ActivationProblem,
        activate_backward,
        ActivationMethods.activate_backward,
        inputs="x y dy",
        outputs="dx",
        kinds="backward",
        reusable="x y dy",
        features=MODE_FEATURES,
    )
)
