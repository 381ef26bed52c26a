"""Elementwise operations. Those that need only one NumPy call write directly to the result."""

import numpy

from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.tensor import ElementwiseProblem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.reference.fast.blocks import formula_in_blocks
from dnnbackend.reference.formulas.tensor import OPERATIONS
from dnnbackend.runtime.dtypes import HALVES


def activation(problem: ActivationProblem) -> Launch:
    alpha = problem.activation.alpha
    limits = {"relu": (0, numpy.inf), "relu6": (0, 6), "clipped_relu": (0, alpha)}

    def clip(call: Call) -> None:
        # Against a scalar, clip is three times as fast as maximum.
        numpy.asarray(call.x).clip(*limits[problem.activation.mode], numpy.asarray(call.y))

    is_clip = problem.kind == "forward" and problem.activation.mode in limits
    if is_clip and problem.dtype not in HALVES:
        return clip
    return formula_in_blocks(problem, problem.x)


def elementwise(problem: ElementwiseProblem) -> Launch:
    def unscaled(call: Call) -> None:
        a, b = (call.number if x is None else numpy.asarray(x) for x in (call.a, call.b))
        OPERATIONS[problem.operation](a, b, out=numpy.asarray(call.y))

    if problem.scaled or problem.dtype in HALVES:
        return formula_in_blocks(problem, problem.y)
    return unscaled
