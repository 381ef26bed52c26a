"""Runs one case on every runner that a backend offers, and compares with the oracle."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import numpy

from dnnbackend.conformance.bounds import allowed
from dnnbackend.conformance.case import Case, Data, forward_of
from dnnbackend.conformance.fenced import Fenced
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import FLOATS, Array, float64, store
from dnnbackend.support import DnnSupport

_SPREAD_NAN = {Trait.NON_FINITE, Trait.WINOGRAD, Trait.FFT}


def plans(support: DnnSupport, problem: Problem) -> Iterator[Plan]:
    """A plan for each runner, but for those that refuse when they are compiled."""
    for runner in support.runners(problem):
        try:
            yield support.plan(problem, algorithm=runner.name)
        except UnsupportedError:
            continue


class Trial(NamedTuple):
    """A plan, with all that it is launched on."""

    plan: Plan
    arrays: Mapping[str, Array]
    values: Mapping[str, Any]


def trials(support: DnnSupport, case: Case, arrays: Mapping[str, Array]) -> Iterator[Trial]:
    problem, forward = case.problem, forward_of(case.problem)
    if not (isinstance(problem, RnnProblem) and forward):
        yield from (Trial(plan, arrays, case.fresh_values()) for plan in plans(support, problem))
        return
    # An RNN's backward pass follows the backend's own forward, whose reserve they all share.
    for first in {plan.origin: plan for plan in plans(support, forward)}.values():
        results, returned = run(support, Trial(first, arrays, case.fresh_values()))
        for plan in plans(support, attrs.evolve(problem, origin=first.origin)):
            yield Trial(plan, {**arrays, "y": results["y"]}, {"reserve": returned.reserve})


def oracle_inputs(case: Case, arrays: Mapping[str, Array]) -> dict[str, Any]:
    stated = forward_of(case.problem) if isinstance(case.problem, RnnProblem) else None
    values = (stated or case.problem).launch_values(case.fresh_values())
    if (reserve := values.get("reserve")) and reserve.dropout_state:
        reserve.dropout_key = reserve.dropout_state.advance()
    return {**arrays, **values}


def check(support: DnnSupport, case: Case) -> dict[str, float]:
    """Each runner's worst error as a fraction of its bound; empty if the case is unsupported.

    Raises AssertionError when a runner is wrong.
    """
    arrays = case.arrays()
    given = oracle_inputs(case, arrays)
    expected = evaluate(case.problem, given)
    bounds_for = functools.cache(functools.partial(allowed, case, given, expected))
    ratios = {}
    for trial in trials(support, case, arrays):
        plan = trial.plan
        if case.data == Data.NON_FINITE and plan.traits & _SPREAD_NAN:
            continue
        try:
            results, bounds = run(support, trial, case.reuses)[0], bounds_for(plan.traits)
            errors = [
                compare(name, results[name], expected[name], bounds[name]) for name in expected
            ]
        except AssertionError as error:
            raise AssertionError(f"{error}\n{case!r}\n{plan.explain()}") from None
        ratios[plan.algorithm] = max(errors)
    return ratios


def run(
    support: DnnSupport, trial: Trial, reuses: str | None = None
) -> tuple[dict[str, Array], Any]:
    """Launches on fenced operands and scratch. Gives what was written, and what was returned."""
    (plan, arrays, values), device = trial, support.device
    problem = plan.problem
    read = (*problem.input_names, *problem.updated)
    operands = {
        name: Fenced(device, spec, arrays[name] if name in read else None)
        for name, spec in problem.operands.items()
    }
    if reuses:
        operands[problem.output_names[0]] = operands[reuses]
    scratch = Fenced(device, plan.scratch_spec)
    returned = plan(*(each.tensor for each in operands.values()), scratch=scratch.tensor, **values)
    results = {}
    for name, operand in {**operands, "scratch": scratch}.items():
        if name in (*problem.output_names, *problem.updated, "scratch"):
            results[name], intact = operand.read()
            if not intact:
                raise AssertionError(f"memory around {name} was overwritten")
        elif name != reuses and not operand.is_unchanged():
            raise AssertionError(f"the input {name} was changed")
    if plan.scratch_for:
        needed = plan.scratch_for(problem.launch_values(values))
        if not scratch.is_unchanged(needed):
            raise AssertionError(f"scratch was written past the {needed} bytes of scratch_for")
    return results, returned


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
