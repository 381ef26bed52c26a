"""Pointwise arithmetic and activations."""

import math
from typing import Any

from dnnbackend import Activation, Tensor
from dnnbackend.torch.compiler.translations.table import TRANSLATIONS, translates
from dnnbackend.torch.compiler.writer import Writer, require


@translates("add", "add")
@translates("sub", "subtract")
@translates("mul", "multiply")
@translates("maximum", "max")
@translates("minimum", "min")
def binary(operation: str, ops: Writer, y: Tensor, a: Any, b: Any, alpha: float = 1) -> None:
    require(not (isinstance(a, complex) or isinstance(b, complex)), "it has a complex number")
    # An operand is wider than the result if it has no axes, or if the operator works in place.
    tensors = (each for each in (y, a, b) if not isinstance(each, int | float))
    dtype = max((each.dtype for each in tensors), key=lambda each: each.itemsize)
    a, b = (float(n) if isinstance(n, int | float) else ops.cast(n, dtype) for n in (a, b))
    with ops.computed_as(dtype, y) as result:
        ops.elementwise(operation, a, b, b_scale=alpha, out=result)


@translates("div")
def _divide(ops: Writer, y: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> None:
    require(rounding_mode is None, "it rounds its quotient")
    binary("divide", ops, y, a, b)


@translates("rsub")
def _subtract_from(ops: Writer, y: Tensor, a: Any, b: Any, alpha: float = 1) -> None:
    binary("subtract", ops, y, b, a, alpha)


@translates("neg")
def _negate(ops: Writer, y: Tensor, x: Tensor) -> None:
    binary("multiply", ops, y, x, -1)


@translates("reciprocal")
def _reciprocal(ops: Writer, y: Tensor, x: Tensor) -> None:
    binary("divide", ops, y, 1, x)


@translates("addcmul")
def _add_multiple(
    ops: Writer, y: Tensor, addend: Tensor, a: Tensor, b: Tensor, value: float = 1
) -> None:
    binary("multiply", ops, product := ops.like(y), a.broadcast_to(y.shape), b)
    binary("add", ops, y, addend, product, value)


@translates("relu", "relu")
@translates("sigmoid", "sigmoid")
@translates("tanh", "tanh")
@translates("silu", "silu")
@translates("mish", "mish")
@translates("hardsigmoid", "hard_sigmoid")
@translates("hardswish", "hard_swish")
@translates("abs", "abs")
@translates("exp", "exp")
@translates("log", "log")
@translates("sqrt", "sqrt")
def _activate(activation: Activation | str, ops: Writer, y: Tensor, x: Tensor) -> None:
    ops.activate(x, activation, out=y)


@translates("gelu")
def _gelu(ops: Writer, y: Tensor, x: Tensor, approximate: str = "none") -> None:
    ops.activate(x, "gelu" if approximate == "none" else "gelu_tanh", out=y)


@translates("leaky_relu")
def _leaky_relu(ops: Writer, y: Tensor, x: Tensor, slope: float = 0.01) -> None:
    ops.activate(x, Activation("leaky_relu", slope), out=y)


@translates("_prelu_kernel")
def _prelu(ops: Writer, y: Tensor, x: Tensor, slope: Tensor) -> None:
    negative = ops.elementwise("min", x, 0, out=ops.like(y))
    _add_multiple(ops, y, ops.activate(x, "relu", out=ops.like(y)), negative, slope)


@translates("elu")
def _elu(ops: Writer, y: Tensor, x: Tensor, alpha: float = 1, *scales: float) -> None:
    require(set(scales) <= {1}, "it is scaled")
    ops.activate(x, Activation("elu", alpha), out=y)


@translates("softplus")
def _softplus(ops: Writer, y: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> None:
    is_plain = beta == 1 and threshold >= 20 and x.dtype != "float64"
    require(is_plain, "its beta or its threshold would show")
    ops.activate(x, "softplus", out=y)


@translates("glu")
def _glu(ops: Writer, y: Tensor, x: Tensor, axis: int = -1) -> None:
    before, half = [slice(None)] * (axis % x.ndim), y.shape[axis]
    gate = ops.activate(x[*before, half:], "sigmoid", out=ops.like(y))
    ops.elementwise("multiply", x[*before, :half], gate, out=y)


@translates("rsqrt")
def _inverse_root(ops: Writer, y: Tensor, x: Tensor) -> None:
    _reciprocal(ops, y, ops.activate(x, "sqrt", out=ops.like(y)))


@translates("pow")
def _power(ops: Writer, y: Tensor, x: Tensor, exponent: float) -> None:
    require(isinstance(exponent, int | float), "its exponent is a tensor")
    if exponent == 2:
        ops.elementwise("multiply", x, x, out=y)
    elif exponent == 3:
        ops.elementwise("multiply", ops.elementwise("multiply", x, x, out=ops.like(y)), x, out=y)
    elif exponent == -1:  # the activation would lose the sign of a zero
        _reciprocal(ops, y, x)
    elif abs(exponent) == 0.5:
        TRANSLATIONS["sqrt" if exponent > 0 else "rsqrt"](ops, y, x)
    else:
        ops.activate(x, Activation("power", gamma=exponent), out=y)


@translates("clamp clamp_min")
def _clamp(ops: Writer, y: Tensor, x: Tensor, low: Any = None, high: Any = None) -> None:
    if low == 0 and high in (None, 6):
        ops.activate(x, "relu" if high is None else "relu6", out=y)
    elif low == 0 and isinstance(high, int | float) and 0 < high < math.inf:
        ops.activate(x, Activation("clipped_relu", high), out=y)
    elif high is None:
        binary("max", ops, y, x, low)
    else:
        if low is not None:
            binary("max", ops, raised := ops.like(y), x.broadcast_to(y.shape), low)
            x = raised
        binary("min", ops, y, x, high)


@translates("clamp_max")
def _clamp_above(ops: Writer, y: Tensor, x: Tensor, high: Any) -> None:
    _clamp(ops, y, x, None, high)


@translates("hardtanh")
def _hard_tanh(ops: Writer, y: Tensor, x: Tensor, low: float = -1, high: float = 1) -> None:
    _clamp(ops, y, x, low, high)
