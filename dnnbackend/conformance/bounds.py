"""How far each element of a right answer may lie from the oracle's.

A bound function gives the error before the result is rounded to its type. `allowed` adds that
rounding.
"""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy

from dnnbackend.conformance.case import Case, Data, exact_limit, terms
from dnnbackend.ops.activation import Activation
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.convolution import ConvolutionProblem, convolve
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.formulas import evaluate
from dnnbackend.reference.formulas.activation import apply
from dnnbackend.reference.formulas.batch_norm import over_batch
from dnnbackend.runtime.dtypes import FLOATS, Array, DType, accumulator, float64

Errors = dict[str, Any]


def roundoff(dtype: DType) -> float:
    """The unit roundoff of a float type; integers are computed in float32."""
    return float(ml_dtypes.finfo(dtype if dtype in FLOATS else numpy.float32).eps) / 2


def _rounding(values: Any, dtype: DType) -> Any:
    """Twice the most that rounding to a float type can change the values."""
    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal) if dtype in FLOATS else 0
    return 2 * roundoff(dtype) * abs(values) + tiny


def sum_error(count: int, magnitude: Any, dtype: DType) -> Any:
    """For `count` terms whose absolute values add up to `magnitude`, in any order."""
    return 2 * min(count, 4 * math.sqrt(count)) * roundoff(accumulator(dtype)) * magnitude


class Context(SimpleNamespace):
    """The inputs (in float64) and launch values by name, and the runner's `traits`."""

    traits: frozenset[Trait]
    exact: bool  # the data are small integers

    def oracle(self, problem: Problem, **changes: Any) -> dict[str, Array]:
        return evaluate(problem, {**vars(self), **changes})

    def magnitudes(self, problem: Problem) -> dict[str, Array]:
        """The operation on the absolute values of its inputs."""
        names = (*problem.input_names, *problem.updated)
        return self.oracle(problem, **{name: abs(getattr(self, name)) for name in names})


def linear(problem: Problem, given: Context) -> Errors:
    [(name, magnitude)] = given.magnitudes(problem).items()
    dtype = problem.outputs[0].dtype
    error = sum_error(terms(problem), magnitude, dtype)
    if dtype not in FLOATS:
        return {name: 0}
    if Trait.TF32 in given.traits:
        error += 2**-9 * magnitude
    if given.traits & {Trait.WINOGRAD, Trait.FFT}:
        # Their transforms mix neighbouring elements, and may be kept in the operands' type.
        return {name: error + 16 * roundoff(dtype) * numpy.nanmax(magnitude, initial=0)}
    if problem.updated:  # the new part may be rounded before it is added
        part = given.oracle(problem, **{name: numpy.zeros_like(magnitude)})[name]
        error += _rounding(part, dtype)
    if given.exact:
        error = numpy.where(magnitude <= exact_limit(dtype), -numpy.inf, error)
    return {name: error}


def through(activation: Activation, x: Array, error: Any, dtype: DType) -> Any:
    """The error after an activation, whose input `x` is off by up to `error`."""
    unit, y = roundoff(accumulator(dtype)), apply(activation, x)
    if activation.mode == "power":
        error = error + 4 * unit * (abs(x) + abs(activation.alpha / (activation.beta or 1)))
    moved = numpy.maximum(*(abs(apply(activation, x + side * error) - y) for side in (-1, 1)))
    if activation.mode == "power":  # near a base of 0, the side decides between NaN and a number
        base = activation.alpha + activation.beta * x
        moved = numpy.where(abs(base) <= abs(activation.beta) * error, numpy.inf, moved)
    if activation.mode in ("identity", "relu", "relu6", "abs"):
        return moved
    # Kernels compute these as exp(x) - 1 and log(1 + exp(x)), whose error is relative to 1.
    floor = {"elu": abs(activation.alpha), "softplus": 1, "sigmoid": 1}.get(activation.mode, 0)
    return moved + 8 * unit * (abs(y) + floor)


def _normalised(x: Array, error: Any, given: Context, epsilon: float, dtype: DType) -> Any:
    """The values and error after batch norm with given statistics."""
    gain = over_batch(given.scale / numpy.sqrt(given.variance + epsilon), x)
    mean, offset = over_batch(given.mean, x), over_batch(given.offset, x)
    magnitude = (abs(x) + abs(mean)) * abs(gain) + abs(offset)
    error = error * abs(gain) + 8 * roundoff(accumulator(dtype)) * magnitude
    return (x - mean) * gain + offset, error


def _fused(problem: FusedConvolutionProblem, given: Context) -> Errors:
    """Each intermediate may be rounded to the output's type."""
    plain: ConvolutionProblem = convolve(problem.x, problem.w, problem.conv)
    dtype, y = problem.dtype, given.oracle(plain)["y"]
    error = numpy.maximum(linear(plain, given)["y"], 0) + _rounding(y, dtype)
    y, error = given.conv_scale * y, abs(given.conv_scale) * error
    error += _rounding(y, dtype)
    if given.bias is not None:
        y = y + over_batch(given.bias, y)
        error += _rounding(y, dtype)
    if problem.epsilon is not None:
        y, error = _normalised(y, error, given, problem.epsilon, dtype)
        error += _rounding(y, dtype)
    if given.side_input is not None:
        side = given.side_scale * given.side_input
        y = y + side
        error += _rounding(side, dtype) + _rounding(y, dtype)
    return {"y": through(problem.activation, y, error, dtype)}


def _batch_norm_inference(problem: BatchNormProblem, given: Context) -> Errors:
    y, error = _normalised(given.x, 0, given, problem.epsilon, problem.dtype)
    if given.side_input is not None:
        y = y + given.side_input
        error += _rounding(y, accumulator(problem.dtype))
    return {"y": through(problem.activation, y, error, problem.dtype)}


def _pool(problem: PoolingProblem, given: Context) -> Errors:
    if problem.pooling.mode == "max":
        return {"y": -numpy.inf}
    return {"y": sum_error(terms(problem) + 1, given.magnitudes(problem)["y"], problem.dtype)}


def _activate(problem: Any, given: Context) -> Errors:
    return {"y": through(problem.activation, given.x, 0, problem.dtype)}


def _elementwise(problem: Problem, given: Context) -> Errors:
    a, b = abs(given.a_scale * given.a), abs(given.b_scale * given.b)
    return {"y": 4 * roundoff(accumulator(problem.dtype)) * (a + b + a * b)}


def _transform(problem: Problem, given: Context) -> Errors:
    computed = accumulator(*(spec.dtype for spec in problem.operands.values()))
    return {"y": 2 * _rounding(given.scale * given.x, computed) * (given.scale != 1)}


_BOUNDS: dict[str, Callable[[Any, Context], Errors]] = {
    "convolve": linear,
    "convolve_backward_data": linear,
    "convolve_backward_filter": linear,
    "fused_convolve": _fused,
    "batch_norm_inference": _batch_norm_inference,
    "pool": _pool,
    "activate": _activate,
    "elementwise": _elementwise,
    "transform": _transform,
}


def allowed(
    case: Case, given: Mapping[str, Any], expected: Mapping[str, Array], traits: frozenset[Trait]
) -> dict[str, Array]:
    """The largest error of each element. A bound function's -inf demands equality."""
    problem = case.problem
    wide = {n: v.astype(float64) if n in problem.operands else v for n, v in given.items()}
    absent = dict.fromkeys(problem.signature.inputs)
    context = Context(**{**absent, **wide}, traits=traits, exact=case.data == Data.INTEGERS)
    with numpy.errstate(all="ignore"):
        errors = _BOUNDS[problem.signature.method](problem, context)
        bounds = {}
        for name, values in expected.items():
            dtype = problem.operands[name].dtype
            rounding = _rounding(values, dtype) if dtype in FLOATS else 0
            bounds[name] = numpy.broadcast_to(
                numpy.maximum(errors[name] + rounding, 0), values.shape
            )
    return bounds
