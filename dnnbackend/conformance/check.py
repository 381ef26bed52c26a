"""Runs one case on every runner that a backend offers, and judges each result."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from dnnbackend.conformance import adjoint
from dnnbackend.conformance.bounds import allowed
from dnnbackend.conformance.case import Case, Data, forward_of
from dnnbackend.conformance.compare import WrongValue, check_scale, compare
from dnnbackend.conformance.deviations import Deviation, algorithms
from dnnbackend.conformance.fenced import Fenced
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.planning import host_copies, host_fallback
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.runner import Call, Trait
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.support import DnnSupport

__all__ = ["check", "compare", "oracle_inputs"]

_SPREAD_NAN = frozenset({Trait.NON_FINITE, Trait.WINOGRAD, Trait.FFT})
_THE_CORES_OWN = ("empty", host_copies.NAME, host_fallback.NAME)


class Trial(NamedTuple):
    """A plan, with all that it is launched on."""

    plan: Plan
    arrays: Mapping[str, Array]
    values: Mapping[str, Any]


class Verdict(NamedTuple):
    algorithm: str
    error: float  # the worst, as a fraction of its bound
    deviation: str | None  # what excuses a wrong value
    by_backend: bool  # False where the core did all the work


def plans(support: DnnSupport, problem: Problem) -> Iterator[Plan]:
    """A plan for each runner, but for those that refuse when they are compiled."""
    names = [runner.name for runner in support.runners(problem)]
    if len(set(names)) < len(names):
        raise AssertionError(f"two runners have one name, so one cannot be reached: {names}")
    for name in names:
        try:
            yield support.plan(problem, algorithm=name)
        except UnsupportedError:
            continue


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


def run(
    support: DnnSupport, trial: Trial, reuses: str | None = None
) -> tuple[dict[str, Array], Any]:
    """Launches on fenced operands and scratch. Gives what was written, and what was returned."""
    (plan, arrays, values), device = trial, support.device
    problem, stream = plan.problem, _side_stream(device)
    read, written = (
        (*problem.input_names, *problem.updated),
        (*problem.output_names, *problem.updated),
    )
    scratch = Fenced(device, plan.scratch_spec)
    operands = {
        name: Fenced(device, spec, arrays[name] if name in read else None, stream)
        for name, spec in problem.operands.items()
    }
    if reuses:
        operands[problem.output_names[0]] = operands[reuses]
    tensors = [each.tensor for each in operands.values()]
    reserve = None
    if plan.reserve_bytes and problem.kind == "training":
        plan = _with_reserve(
            plan, reserve := Fenced(device, TensorSpec([plan.reserve_bytes], "uint8"))
        )
    returned = plan(*tensors, stream=stream, scratch=scratch.tensor, **values)
    results = {}
    for name in written:
        results[name], intact = operands[name].read()
        if not intact:
            raise AssertionError(f"memory around {name} was overwritten")
    for name in operands.keys() - {*written, reuses}:
        if not operands[name].is_unchanged():
            raise AssertionError(f"the input {name} was changed")
    needed = (
        plan.scratch_for(problem.launch_values(values)) if plan.scratch_for else plan.scratch_bytes
    )
    stream.synchronize()
    if not scratch.is_unchanged(but_for=needed):
        raise AssertionError(f"memory around the {needed} bytes of scratch was overwritten")
    if reserve and not reserve.read()[1]:
        raise AssertionError("memory around the reserve was overwritten")
    return results, returned


def _with_reserve(plan: Plan, reserve: Fenced) -> Plan:
    def launch(call: Call) -> None:
        reserve.tensor.memory.before_write(call.stream)
        call.reserve.memory = reserve.tensor
        plan.launch(call)

    fenced = copy.copy(plan)
    fenced.launch = launch
    return fenced


@functools.cache
def _side_stream(device: Any) -> Any:
    """Not the default stream, which is where a launch that ignores `call.stream` tends to go."""
    return device.create_stream()


class _Judge:
    """The oracle's view of one case."""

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

    @functools.cached_property
    def _other_arrays(self) -> Mapping[str, Array]:
        return attrs.evolve(self.case, seed=self.case.seed + 1).arrays()

    def verdict(self, trial: Trial, deviations: Sequence[Deviation]) -> Verdict:
        plan, case = trial.plan, self.case
        # A lowering's steps are runners that their own operations' cases launch repeatedly.
        repeats = not plan.steps
        if repeats and "reserve" not in trial.values:  # it must keep nothing from this launch
            run(self.support, Trial(plan, self._other_arrays, case.fresh_values()), case.reuses)
        results = run(self.support, trial, case.reuses)[0]
        if repeats and plan.deterministic:
            values = trial.values if "reserve" in trial.values else case.fresh_values()
            again = run(self.support, trial._replace(values=values), case.reuses)[0]
            for name in (
                name for name in results if results[name].tobytes() != again[name].tobytes()
            ):
                raise AssertionError(f"{name} changed in a second run of a deterministic runner")
        error, excuse = 0.0, None
        try:
            error = self.error(results, plan.traits - {Trait.ONE_PASS_VARIANCE})
            self._check_adjoint(plan, results)
        except WrongValue:
            if (excuse := self._excuse(plan, results, deviations)) is None:
                raise
        leaves = [name for name in algorithms(plan, leaves_only=True) if name not in _THE_CORES_OWN]
        return Verdict(plan.algorithm, error, excuse, bool(leaves))

    def _excuse(
        self, plan: Plan, results: Mapping[str, Array], deviations: Sequence[Deviation]
    ) -> str | None:
        for deviation in deviations:
            if deviation.covers(self.case, plan):
                return deviation.reason
        if self.case.data == Data.NON_FINITE and plan.traits & _SPREAD_NAN:
            return f"trait {min(plan.traits & _SPREAD_NAN)}: wrong on NaN or infinity"
        if Trait.ONE_PASS_VARIANCE in plan.traits:
            self.error(results, plan.traits)  # the trait has a bound of its own
            return f"trait {Trait.ONE_PASS_VARIANCE}: loses digits under a large mean"
        return None

    @functools.cached_property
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
    """A verdict for each runner, so none if the case is unsupported; or AssertionError."""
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
    """For each runner that is right, its worst error as a fraction of its bound.

    A wrong runner raises AssertionError, unless its traits declare the deviation.
    """
    return {each.algorithm: each.error for each in judge(support, case) if not each.deviation}
