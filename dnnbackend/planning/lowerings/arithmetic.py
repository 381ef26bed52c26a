"""Subtraction, division and every elementwise gradient, from add, multiply and activations."""

import attrs
import numpy

from dnnbackend.ops.elementwise_backward import ElementwiseBackwardProblem
from dnnbackend.ops.tensor import NUMBER, ElementwiseNumberProblem, ElementwiseProblem
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.lowerings.terms import Term, reduce_into
from dnnbackend.planning.steps import Passed
from dnnbackend.runtime.dtypes import HALVES, accumulator, int8
from dnnbackend.runtime.spec import TensorSpec


def _scaled(recipe: Recipe, name: str) -> Term:
    """The operand "a" or "b" times its scale, or the number in its place."""
    if name not in recipe.operands:
        number = recipe.temporary(TensorSpec((), recipe.problem.dtype))
        return Term(recipe, recipe.fill(number, Passed(NUMBER)))
    return Term(recipe, recipe[name]).scaled(recipe.scale(f"{name}_scale"))


def _lift(divisor: Term) -> Term:
    """1, or where the divisor's reciprocal overflows, a power of two that makes it normal."""
    recipe, limits = divisor.recipe, numpy.finfo(divisor.slot.dtype)
    lift = divisor.power(-1).slot
    recipe.activate(lift, lift, "abs")
    # No finite number exceeds 4 / tiny. The factors stay apart, since their product is subnormal.
    recipe.elementwise("min", lift, 4 * 2.0**limits.nmant, lift, a_scale=float(limits.tiny))
    return Term(recipe, recipe.elementwise("max", lift, 1.0, lift, a_scale=0.25))


def basic_arithmetic(problem: ElementwiseProblem, recipe: Recipe) -> bool:
    """16-bit data is left to `as_float32`, since a number or a reciprocal must not be rounded."""
    operation, y = problem.operation, recipe["y"]
    has_number = isinstance(problem, ElementwiseNumberProblem)
    if problem.dtype in HALVES or not (has_number or operation in ("subtract", "divide")):
        return False
    a, b = _scaled(recipe, "a"), _scaled(recipe, "b")
    if has_number:
        recipe.elementwise(operation, a.slot, b.slot, y)
    elif operation == "subtract":
        recipe.elementwise("add", a.slot, b.slot, y, b_scale=-1.0)
    else:
        lift = _lift(b)
        lifted = recipe.elementwise("multiply", a.slot, lift.slot, recipe.temporary(y.spec.like()))
        recipe.elementwise("multiply", lifted, (b * lift).power(-1).slot, y)
    return True


def summed_gradients(problem: ElementwiseBackwardProblem, recipe: Recipe) -> bool:
    """Takes the gradients as if nothing were broadcast, and then sums them."""
    if not problem.has_sums:
        return False
    dy = recipe["dy"]
    if problem.operation == "add" and not problem.scaled:
        terms = dict.fromkeys(problem.output_names, dy)
    else:
        wide = dy.spec.like(dtype=accumulator(dy.dtype))
        summed = [name for name in problem.output_names if recipe[name].shape != dy.shape]
        terms = {name: recipe.temporary(wide) for name in summed}
        recipe.rerun({name: recipe[name].broadcast_to(dy.shape) for name in "ab"} | terms)
    for name, each in terms.items():
        reduce_into(recipe, "sum", each, recipe[name])
    return True


def _whole(term: Term) -> Term:
    """The term, which holds small integers, with 0 for NaN. Only this conversion drops a NaN."""
    recipe, spec = term.recipe, term.slot.spec
    stored = recipe.copy(term.slot, recipe.temporary(spec.like(dtype=int8)))
    return attrs.evolve(term, slot=recipe.copy(stored, recipe.temporary(spec.like())))


def _shares(larger: Term, smaller: Term) -> tuple[Term, Term]:
    """Each side's share of a maximum's gradient: 1 or 0, a half at a tie, and 1 beside a NaN."""
    sizes = larger.then("abs") + smaller.then("abs")
    is_ordered = _whole(sizes.combine("min", 0.0) + 1.0)
    difference = larger - smaller  # NaN for equal infinities, which tie
    half_sign = _whole(difference.gradient("abs", is_ordered)) * 0.5
    middle = is_ordered * -0.5 + 1.0
    return middle + half_sign, middle - half_sign


def basic_gradients(problem: ElementwiseBackwardProblem, recipe: Recipe) -> bool:
    if problem.has_sums or problem.dtype in HALVES:
        return False
    dy, operation = Term(recipe, recipe["dy"]), problem.operation
    if operation in ("add", "subtract"):
        da, db = dy, dy if operation == "add" else dy * -1.0
    else:
        a, b = _scaled(recipe, "a"), _scaled(recipe, "b")
        if operation == "multiply":
            da, db = dy * b, dy * a
        elif operation == "divide":
            da, db = dy / b, a / b / b * dy * -1.0
        else:
            shares = _shares(a, b) if operation == "max" else _shares(b, a)
            da, db = (dy * share for share in shares)
    for name, gradient in ("a", da), ("b", db):
        if name in recipe.operands:
            recipe.copy(gradient.slot, recipe[f"d{name}"], recipe.scale(f"{name}_scale"))
    return True
