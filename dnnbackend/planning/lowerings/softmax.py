"""Softmax from reductions and elementwise steps."""

import numpy

from dnnbackend.ops.features import BASE_FEATURES
from dnnbackend.ops.softmax import SOFTMAX, SoftmaxProblem
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import Term, load, reduced, store


def decomposed_softmax(problem: SoftmaxProblem, recipe: Recipe) -> bool:
    if problem.kind == "forward":
        store("y", _forward(problem, load(recipe, "x")))
    else:
        store("dx", _backward(problem, load(recipe, "y"), load(recipe, "dy")))
    return True


def _forward(problem: SoftmaxProblem, x: Term) -> Term:
    x -= reduced("max", x, problem.axis)
    powers = x.then("exp")
    divisor = reduced("sum", powers, problem.axis)
    if problem.log:
        x -= log_of_divisor(divisor)
        return x
    powers /= divisor
    return powers


def log_of_divisor(divisor: Term) -> Term:
    """The logarithm of a number from 1 to a row's length, for backends without that activation.

    For a small `h` the guess has over half of the digits, and a step of Newton's method has all.
    """
    h = 2.0 ** -(numpy.finfo(divisor.slot.dtype).nmant * 2 // 5)
    guess = (divisor.power(h) - divisor.power(-h)) * (0.5 / h)
    return guess + (divisor / guess.then("exp") - 1.0)


def _backward(problem: SoftmaxProblem, y: Term, dy: Term) -> Term:
    if problem.log:
        y = y.then("exp")
    else:
        dy *= y
    y *= reduced("sum", dy, problem.axis)
    dy -= y
    return dy


DECOMPOSED = Lowering(
    "decomposed", SoftmaxProblem, decomposed_softmax, {*BASE_FEATURES, *SOFTMAX.features}
)
