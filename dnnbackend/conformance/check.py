"""Runs one case on every runner that a backend offers, and judges each result."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from dnnbackend.conformance import adjoint
from dnnbackend.conformance.bounds import allowed
from dnnbackend.conformance.case import Case, Data, forward_of
from dnnbackend.conformance.compare import WrongValue, check_scale, compare
from dnnbackend.conformance.deviations import Deviation, algorithms
from dnnbackend.conformance.launching import Trial, run, trials
from dnnbackend.errors import UnsupportedError
from dnnbackend.locks import cached_property
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.ops.rnn import Reserve
from dnnbackend.planning.compiled import HOST_FALLBACK
from dnnbackend.planning.lowerings import EMPTY, host_copies
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import Array
from dnnbackend.support import DnnSupport

_SPREAD_NAN = frozenset({Trait.NON_FINITE, Trait.WINOGRAD, Trait.FFT})
# Deviations with a wider bound of their own. A result that needs it is counted as a deviation.
WIDER_BOUNDS = {
    Trait.ONE_PASS_VARIANCE: "loses digits under a large mean",
    Trait.NARROW_SUMS: "rounds partial sums to 16 bits",
}
_CORE_RUNNERS = (EMPTY.name, host_copies.NAME, HOST_FALLBACK)


class Verdict(NamedTuple):
    algorithm: str
    error: float  # the worst, as a fraction of its bound
    deviation: str | None  # what excuses a wrong value
    by_backend: bool  # False where the core did all the work


def is_by_backend(plan: Plan) -> bool:
    return any(name not in _CORE_RUNNERS for name in algorithms(plan, leaves_only=True))


def declared_excuse(case: Case, plan: Plan, deviations: Sequence[Deviation]) -> str | None:
    """What allows the plan any wrong value in this case."""
    for deviation in deviations:
        if deviation.covers(case, plan):
            return deviation.reason
    if case.data == Data.NON_FINITE and plan.traits & _SPREAD_NAN:
        return f"trait {min(plan.traits & _SPREAD_NAN)}: wrong on NaN or infinity"
    return None


def oracle_inputs(case: Case, arrays: Mapping[str, Array]) -> dict[str, Any]:
    """The arrays and the case's checked launch values, by name, as a formula takes them."""
    stated = forward_of(case.problem) if case.problem.op.reserve == "reads" else None
    values = (stated or case.problem).launch_values(case.fresh_values())
    if isinstance(reserve := values.get("reserve"), Reserve) and reserve.dropout_state:
        reserve.dropout_key = reserve.dropout_state.advance()
    return {**arrays, **values}


class _Judge:
    """Judges runners' results for one case against the oracle's."""

    def __init__(self, support: DnnSupport, case: Case, arrays: Mapping[str, Array]) -> None:
        self.support, self.case, self.arrays = support, case, arrays
        given = oracle_inputs(case, arrays)
        self.expected = evaluate(case.problem, given)
        self.bounds = functools.cache(functools.partial(allowed, case, given, self.expected))

    def error(self, results: Mapping[str, Array], traits: frozenset[Trait]) -> float:
        bounds = self.bounds(traits)
        if traits & {Trait.WINOGRAD, Trait.FFT} and isinstance(
            self.case.problem, ConvolutionProblem
        ):
            for name, want in self.expected.items():
                check_scale(name, results[name], want, bounds[name])
        return max(
            compare(name, results[name], want, bounds[name]) for name, want in self.expected.items()
        )

    @cached_property
    def _other_arrays(self) -> Mapping[str, Array]:
        return attrs.evolve(self.case, seed=self.case.seed + 1).arrays()

    def verdict(self, trial: Trial, deviations: Sequence[Deviation]) -> Verdict:
        plan, case = trial.plan, self.case
        # A lowering runs only once: its steps' runners are repeated in their own cases.
        repeats = not plan.steps
        if repeats and "reserve" not in trial.values:  # first on other data, to catch stale state
            run(self.support, Trial(plan, self._other_arrays, case.fresh_values()), case.reuses)
        results = run(self.support, trial, case.reuses)[0]
        if repeats and plan.deterministic:
            values = trial.values if "reserve" in trial.values else case.fresh_values()
            again = run(self.support, trial._replace(values=values), case.reuses)[0]
            for name, first in results.items():
                if first.tobytes() != again[name].tobytes():
                    message = f"{name} changed in a second run of a deterministic runner"
                    raise AssertionError(message)
        error, excuse = 0.0, None
        try:
            error = self.error(results, plan.traits.difference(WIDER_BOUNDS))
            self._check_adjoint(plan, results)
        except WrongValue:
            if (excuse := self._excuse(plan, results, deviations)) is None:
                raise
        return Verdict(plan.algorithm, error, excuse, is_by_backend(plan))

    def _excuse(
        self, plan: Plan, results: Mapping[str, Array], deviations: Sequence[Deviation]
    ) -> str | None:
        if excuse := declared_excuse(self.case, plan, deviations):
            return excuse
        if trait := min(plan.traits.intersection(WIDER_BOUNDS), default=None):
            self.error(results, plan.traits)
            return f"trait {trait}: {WIDER_BOUNDS[trait]}"
        return None

    @cached_property
    def _forward(self) -> tuple[Mapping[str, Array], Mapping[str, Array]] | None:
        """The backend's own forward pass, if it is right and this is a linear gradient."""
        if (stated := adjoint.forward_case(self.case, self.arrays)) is None:
            return None
        case, arrays = stated
        try:
            plan = self.support.plan(case.problem)
            results = run(self.support, Trial(plan, arrays, {}))[0]
            (judge := _Judge(self.support, case, arrays)).error(results, plan.traits)
        except (UnsupportedError, WrongValue):  # the forward's own cases report that
            return None
        except AssertionError as error:
            raise AssertionError(f"in the forward pass, {plan.algorithm}: {error}") from None
        return {**arrays, **results}, judge.bounds(plan.traits)

    def _check_adjoint(self, plan: Plan, results: Mapping[str, Array]) -> None:
        if self._forward is not None:
            backward = {**self.arrays, **results}, self.bounds(plan.traits)
            if message := adjoint.mismatch(self.case.problem, backward, self._forward):
                raise WrongValue(message)


def judge(support: DnnSupport, case: Case, deviations: Sequence[Deviation] = ()) -> list[Verdict]:
    """A verdict for each runner, and none if unsupported. A wrong runner raises AssertionError."""
    arrays, verdicts = case.arrays(), []
    examiner = functools.cache(lambda: _Judge(support, case, arrays))
    for trial in trials(support, case, arrays):
        try:
            verdicts.append(examiner().verdict(trial, deviations))
        except AssertionError as error:
            steps = " > ".join(dict.fromkeys(algorithms(trial.plan)))
            raise AssertionError(f"{steps}: {error}\nin {case!r}") from None
    return verdicts


def check(support: DnnSupport, case: Case) -> dict[str, float]:
    """Runs a case on every runner and lowering that a backend offers for it.

    Returns:
        For each that is right, its worst error as a fraction of its bound. It is empty if the
        case is unsupported.

    Raises:
        AssertionError: A runner is wrong, and its traits do not declare that deviation.
    """
    return {each.algorithm: each.error for each in judge(support, case) if not each.deviation}
