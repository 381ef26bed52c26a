"""Runs one case on every runner that a backend offers, and compares with the oracle."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from dnnbackend.conformance.bounds import allowed
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.fenced import Fenced
from dnnbackend.errors import UnsupportedError
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import FLOATS, Array, float64, store
from dnnbackend.support import DnnSupport

_SPREAD_NAN = {Trait.NON_FINITE, Trait.WINOGRAD, Trait.FFT}


def plans(support: DnnSupport, case: Case) -> Iterator[Plan]:
    """A plan for each runner, but for those that refuse when they are compiled."""
    for runner in support.runners(case.problem):
        try:
            yield support.plan(case.problem, algorithm=runner.name)
        except UnsupportedError:
            continue


def check(support: DnnSupport, case: Case) -> dict[str, float]:
    """Each runner's worst error as a fraction of its bound; empty if the case is unsupported.

    Raises AssertionError when a runner is wrong.
    """
    arrays = case.arrays()
    given = {**arrays, **case.problem.launch_values(case.values)}
    expected = evaluate(case.problem, given)
    ratios = {}
    for plan in plans(support, case):
        if case.data == Data.NON_FINITE and plan.traits & _SPREAD_NAN:
            continue
        try:
            results = run(support, plan, case, arrays)
            bounds = allowed(case, given, expected, plan.traits)
            errors = [
                compare(name, results[name], expected[name], bounds[name]) for name in expected
            ]
        except AssertionError as error:
            raise AssertionError(f"{error}\n{case!r}\n{plan.explain()}") from None
        ratios[plan.algorithm] = max(errors)
    return ratios


def run(
    support: DnnSupport, plan: Plan, case: Case, arrays: Mapping[str, Array]
) -> dict[str, Array]:
    """Launches on fenced operands and scratch, and gives all that was written."""
    problem, device = case.problem, support.device
    operands = {name: Fenced(device, s, arrays.get(name)) for name, s in problem.operands.items()}
    if case.reuses:
        operands[problem.output_names[0]] = operands[case.reuses]
    scratch = Fenced(device, plan.scratch_spec)
    plan(*(each.tensor for each in operands.values()), scratch=scratch.tensor, **case.values)
    results = {}
    for name, operand in {**operands, "scratch": scratch}.items():
        if name in (*problem.output_names, *problem.updated, "scratch"):
            results[name], intact = operand.read()
            if not intact:
                raise AssertionError(f"memory around {name} was overwritten")
        elif name != case.reuses and not operand.is_unchanged():
            raise AssertionError(f"the input {name} was changed")
    return results


def _rounded(values: Any, like: Array) -> Array:
    result = numpy.empty_like(like)
    store(result, numpy.asarray(values))
    return result.astype(float64)


def compare(name: str, got: Array, expected: Array, bound: Array) -> float:
    """The worst error as a fraction of its bound, or AssertionError if that is over 1."""
    with numpy.errstate(all="ignore"):
        wide = got.astype(float64)
        # Rounding, saturation and overflow may take a value anywhere that they take its bounds.
        low, high = _rounded(expected - bound, got), _rounded(expected + bound, got)
        same = (wide == _rounded(expected, got)) | (numpy.isnan(wide) & numpy.isnan(expected))
        ratio = numpy.where(same, 0, abs(wide - expected) / bound)
        reachable = (low <= wide) & (wide <= high) & ((got.dtype not in FLOATS) | numpy.isinf(wide))
        undecided = numpy.isinf(bound) & ~numpy.isinf(expected)
        ratio = numpy.where(
            reachable | undecided, 0, numpy.where(numpy.isnan(ratio), numpy.inf, ratio)
        )
    worst = float(ratio.max(initial=0))
    if worst > 1:
        at = tuple(int(i) for i in numpy.unravel_index(ratio.argmax(), ratio.shape))
        raise AssertionError(
            f"{name}{list(at)} is {wide[at]}, not {expected[at]} within {bound[at]:.3g}; "
            f"{(ratio > 1).sum()} of {ratio.size} elements are wrong"
        )
    return worst
