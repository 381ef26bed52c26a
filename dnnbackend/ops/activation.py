"""Activation functions."""

from enum import StrEnum
from typing import ClassVar

import attrs

from dnnbackend.arguments import as_choice, as_finite
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.problem import Problem, Signature, check_operand, required, signature
from dnnbackend.runtime.spec import TensorSpec


class ActivationMode(StrEnum):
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
    """A function and its parameters, which default to the usual function. Unused ones are 0."""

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
class ActivationProblem(Problem):
    FAMILY = "activation"
    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "forward": signature("activate", "x", "y", reusable="x"),
        "backward": signature("activate_backward", "x y dy", "dx", reusable="x y dy"),
    }

    x: TensorSpec
    y: TensorSpec
    dy: TensorSpec | None = None
    dx: TensorSpec | None = None
    activation: Activation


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
