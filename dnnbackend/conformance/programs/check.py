"""Compiles one function, calls the program in each way, and judges what it gives."""

import itertools
from collections.abc import Mapping, Sequence

from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import WIDER_BOUNDS, Verdict, declared_excuse, is_by_backend
from dnnbackend.conformance.compare import WrongValue, compare
from dnnbackend.conformance.deviations import Deviation
from dnnbackend.conformance.fenced import Fenced
from dnnbackend.conformance.programs.case import ProgramCase
from dnnbackend.conformance.programs.oracle import Oracle
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Trait
from dnnbackend.programs.program import Program
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.support import DnnSupport

Outcome = dict[str, Array]  # the results, and the arguments after the call


def _fenced(
    support: DnnSupport, specs: Mapping[str, TensorSpec], arrays: Mapping[str, Array]
) -> dict[str, Fenced]:
    return {name: Fenced(support.device, spec, arrays[name]) for name, spec in specs.items()}


def _read(tensors: Mapping[str, Fenced]) -> Outcome:
    outcome = {}
    for name, tensor in tensors.items():
        outcome[name], is_intact = tensor.read()
        if not is_intact:
            raise AssertionError(f"memory around {name} was overwritten")
    return outcome


def _compiled(
    support: DnnSupport, case: ProgramCase, arrays: Mapping[str, Array], others: Mapping[str, Array]
) -> tuple[Program, dict[str, Fenced]]:
    """The constants hold the right values only at the time when the program should read them."""
    constants = _fenced(support, case.constants, arrays if case.freeze else others)
    function = case.function(support, {name: each.tensor for name, each in constants.items()})
    program = support.compile(function, *case.arguments.values(), freeze=case.freeze)
    program(*(each.tensor for each in _fenced(support, case.arguments, others).values()))
    support.device.synchronize()
    for name, each in constants.items():
        each.write((others if case.freeze else arrays)[name])
    return program, constants


def _outcomes(
    support: DnnSupport, case: ProgramCase, arrays: Mapping[str, Array]
) -> tuple[Program, list[Outcome]]:
    others = case.arrays(variant=1)
    program, constants = _compiled(support, case, arrays, others)
    plain, guarded, later = (_fenced(support, case.arguments, a) for a in (arrays, arrays, others))
    results = program(*(each.tensor for each in plain.values()))

    # With memory of our own, a stray write shows, and so does a read of what was never written.
    out = {f"result {at}": Fenced(support.device, spec) for at, spec in enumerate(program.results)}
    scratch = Fenced(support.device, TensorSpec([program.scratch_bytes], "uint8"))
    targets = [each.tensor for each in out.values()]
    program(*(each.tensor for each in guarded.values()), out=targets, scratch=scratch.tensor)
    _read({"the scratch": scratch})

    program(*(each.tensor for each in later.values()))  # it must leave the earlier results alone
    if changed := [name for name, each in constants.items() if not each.is_unchanged()]:
        raise AssertionError(f"the constant {changed[0]} was changed")
    returned = {name: each.numpy() for name, each in zip(out, results, strict=True)}
    return program, [returned | _read(plain), _read(out | guarded)]


def _error(oracle: Oracle, outcomes: Sequence[Outcome], traits: frozenset[Trait]) -> float:
    def within(bounds: Mapping[str, Array]) -> float:
        pairs = itertools.product(outcomes, oracle.expected.items())
        return max(compare(name, got[name], want, bounds[name]) for got, (name, want) in pairs)

    bounds = oracle.bounds(traits)
    try:
        return within(next(bounds))
    except WrongValue:
        return within(next(bounds))


def _error_or_excuse(
    case: ProgramCase,
    oracle: Oracle,
    program: Program,
    outcomes: Sequence[Outcome],
    deviations: Sequence[Deviation],
) -> tuple[float, str | None]:
    for at, (got, wanted) in enumerate(zip(program.results, oracle.results, strict=True)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            raise AssertionError(f"result {at} is {got}, where the eager calls give {wanted.spec}")
    traits = frozenset(trait for plan in program.steps for trait in plan.traits)
    try:
        return _error(oracle, outcomes, traits.difference(WIDER_BOUNDS)), None
    except WrongValue as wrong:
        for plan in program.steps:
            step = Case(plan.problem, data=Data.NON_FINITE if case.has_nan else Data.NORMAL)
            if excuse := declared_excuse(step, plan, deviations):
                return 0.0, excuse
        if not (trait := min(traits.intersection(WIDER_BOUNDS), default=None)):
            raise WrongValue(f"{wrong}\nfrom {program.explain()}") from None
    _error(oracle, outcomes, traits)
    return 0.0, f"trait {trait}: {WIDER_BOUNDS[trait]}"


def refused(support: DnnSupport, case: ProgramCase) -> list[Problem]:
    """The function's calls that the backend cannot run eagerly."""

    def is_refused(problem: Problem) -> bool:
        try:
            support.plan(problem)
        except UnsupportedError:
            return True
        return False

    return [problem for problem in Oracle(case, case.arrays()).problems if is_refused(problem)]


def judge_program(
    support: DnnSupport, case: ProgramCase, deviations: Sequence[Deviation] = ()
) -> list[Verdict]:
    """One verdict, or none if an eager call is unsupported. A fault raises AssertionError."""
    arrays = case.arrays()
    try:
        program, outcomes = _outcomes(support, case, arrays)
        error, excuse = _error_or_excuse(case, Oracle(case, arrays), program, outcomes, deviations)
    except UnsupportedError as refusal:
        if refused(support, case):
            return []
        raise AssertionError(f"only the program is refused: {refusal}\nin {case!r}") from None
    except AssertionError as fault:
        if not fault.args:  # an `assert` in a pass, whose traceback is the news
            raise RuntimeError("an assertion failed") from fault
        raise AssertionError(f"{fault}\nin {case!r}") from None
    kind = "frozen program" if case.freeze else "live program"
    return [Verdict(kind, error, excuse, any(map(is_by_backend, program.steps)))]


def check_program(support: DnnSupport, case: ProgramCase) -> float | None:
    """The worst error as a fraction of its bound, or None if it is unsupported or deviates.

    Raises:
        AssertionError: The program does not do what the eager calls do.
    """
    return next((each.error for each in judge_program(support, case) if not each.deviation), None)
