"""Elementwise operations. Those that need only one NumPy call write directly to the result."""

import numpy

from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.tensor import ElementwiseProblem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.reference.fast.blocks import formula_in_blocks
from dnnbackend.reference.formulas.tensor import OPERATIONS
from dnnbackend.runtime.dtypes import HALVES


def activation(problem: ActivationProblem) -> Launch:
    def relu(call: Call) -> None:
        # Against a scalar, clip is three times as fast as maximum.
        numpy.asarray(call.x).clip(0, numpy.inf, numpy.asarray(call.y))

    is_relu = problem.kind == "forward" and problem.activation.mode == "relu"
    if is_relu and problem.dtype not in HALVES:
        return relu
    return formula_in_blocks(problem, problem.x)


def elementwise(problem: ElementwiseProblem) -> Launch:
    def unscaled(call: Call) -> None:
        a, b = (call.number if x is None else numpy.asarray(x) for x in (call.a, call.b))
        OPERATIONS[problem.operation](a, b, out=numpy.asarray(call.y))

    if problem.scaled or problem.dtype in HALVES:
        return formula_in_blocks(problem, problem.y)
    return unscaled
