"""GELU, SiLU and their kin from the basic activations, for backends that have only those."""

import math
from collections.abc import Callable

from dnnbackend.ops.activation import Activation, ActivationProblem
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import Term
from dnnbackend.runtime.dtypes import HALVES, float32

_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
# gelu's gate is the sigmoid of x times this polynomial in x ** 2, to within 3e-8. Highest first.
_GELU_FIT = (
    *(3.51255832e-09, -2.64532672e-07, 7.92954763e-06, -1.1061264e-04),
    *(-6.51894751e-05, 7.26661688e-02, 1.59576988),
)
_CLIP = Activation("band_pass", 3)


def _odds(x: Term) -> Term:
    """`exp(x)`, while neither sigmoid is subnormal. It writes over `x`."""
    odds = x.then("sigmoid")
    x *= -1.0
    odds *= x.then("sigmoid").power(-1, out=x.slot)
    return odds


def _exp(x: Term, dy: Term | None = None) -> Term:
    """Times any `dy`. It goes in factors, since the product may be in range where `exp` is not."""
    clipped = x.then(Activation("band_pass", 80 if x.slot.dtype == float32 else 700))
    excess = x - clipped
    excess *= 0.5
    product, factor = _odds(clipped), _odds(excess)
    if dy:
        product *= dy
    product *= factor
    product *= factor
    return product


def _sqrt(x: Term) -> Term:
    return x.power(0.5) + x.combine("min", 0.0)  # the sum is NaN at -inf, unlike the power


def _sqrt_gradient(x: Term, dy: Term) -> Term:
    signed = x.power(-1).gradient("abs", dy)  # the root of -0 is -0, but its power is 0
    return signed / _sqrt(x) * 0.5


def _normal_cdf(x: Term) -> Term:
    square = x * x
    total = square * _GELU_FIT[0]
    for coefficient in _GELU_FIT[1:-1]:
        total += coefficient
        total *= square
    return (x * (total + _GELU_FIT[-1])).then("sigmoid")


def _gelu_gradient(x: Term, dy: Term) -> Term:
    return dy * (_normal_cdf(x) + x * _odds(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)))


def _hard_sigmoid(x: Term) -> Term:
    return (x.then(_CLIP) + 3.0) * (1 / 6)


def _gelu_logit(x: Term) -> Term:
    return x * (x * x * _GELU_CUBIC + _GELU_LINEAR)


def _gelu_tanh_gradient(x: Term, dy: Term) -> Term:
    logit = _gelu_logit(x)
    term = logit.gradient("sigmoid", x)
    return dy * (logit.then("sigmoid") + term * _GELU_LINEAR + term * x * x * (3 * _GELU_CUBIC))


def _mish_gradient(x: Term, dy: Term) -> Term:
    softplus = x.then("softplus")
    return dy * (softplus.then("tanh") + softplus.gradient("tanh", x * x.then("sigmoid")))


_FUNCTIONS: dict[str, Callable[[Term], Term]] = {
    "exp": _exp,
    "sqrt": _sqrt,
    "silu": lambda x: x * x.then("sigmoid"),
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_tanh": lambda x: x * _gelu_logit(x).then("sigmoid"),
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda x: x * _hard_sigmoid(x),
    "mish": lambda x: x * x.then("softplus").then("tanh"),
}
_GRADIENTS: dict[str, Callable[[Term, Term], Term]] = {
    "exp": _exp,
    "log": lambda x, dy: dy / x,
    "sqrt": _sqrt_gradient,
    "gelu": _gelu_gradient,
    "silu": lambda x, dy: dy * (x.then("sigmoid") + x.gradient("sigmoid", x)),
    "gelu_tanh": _gelu_tanh_gradient,
    "hard_sigmoid": lambda x, dy: x.gradient(_CLIP, dy) * (1 / 6),
    "hard_swish": lambda x, dy: (
        dy * (_hard_sigmoid(x) + x.gradient(_CLIP, x.then(_CLIP)) * (1 / 6))
    ),
    "mish": _mish_gradient,
}


def basic_activations(problem: ActivationProblem, recipe: Recipe) -> bool:
    """16-bit data is left to `as_float32`, so that only the result is rounded."""
    mode, x = problem.activation.mode, Term(recipe, recipe["x"])
    if problem.dtype in HALVES or (mode == "gelu" and problem.dtype != float32):
        return False
    if problem.kind == "forward" and mode in _FUNCTIONS:
        recipe.copy(_FUNCTIONS[mode](x).slot, recipe["y"])
    elif problem.kind == "backward" and mode in _GRADIENTS:
        recipe.copy(_GRADIENTS[mode](x, Term(recipe, recipe["dy"])).slot, recipe["dx"])
    return bool(recipe.steps)
