"""The model of rounding that every bound is built from."""

import math
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy

from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import FLOATS, Array, DType, accumulator

Errors = dict[str, Any]
EXACT = -numpy.inf  # as a bound, it allows no error at all, not even the output's rounding
# As a bound, it allows anything, even a number for a NaN. Infinity cannot: sums reach it too.
UNDECIDED = float(numpy.finfo(float).max)


def roundoff(dtype: DType) -> float:
    """The unit roundoff of a float type; integers are computed in float32."""
    return float(ml_dtypes.finfo(dtype if dtype in FLOATS else numpy.float32).eps) / 2


def rounding(values: Any, dtype: DType) -> Any:
    """Twice the most that rounding to a float type can change the values."""
    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal) if dtype in FLOATS else 0
    return 2 * roundoff(dtype) * abs(values) + tiny


def sum_error(count: int, magnitude: Any, dtype: DType) -> Any:
    """The error of summing `count` terms, in any order, whose absolute values total `magnitude`."""
    return 2 * min(count, 4 * math.sqrt(count)) * roundoff(accumulator(dtype)) * magnitude


class Context(SimpleNamespace):
    """What a bound is given: the inputs (in float64) and the launch values, by name."""

    traits: frozenset[Trait]  # the runner's
    exact: bool  # the data are small integers

    def oracle(self, problem: Problem, **changes: Any) -> dict[str, Array]:
        """The formula's results for a problem, on these inputs with some replaced."""
        return evaluate(problem, {**vars(self), **changes})

    def magnitudes(self, problem: Problem) -> dict[str, Array]:
        """The operation on the absolute values of its inputs."""
        names = (*problem.input_names, *problem.updated)
        return self.oracle(problem, **{name: abs(getattr(self, name)) for name in names})
