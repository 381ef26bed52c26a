"""Runs the cases of each operation and type, and counts the outcomes."""

import collections
import fnmatch
import time
import traceback
import zlib
from collections.abc import Callable, Iterable, Sequence

import attrs
import hypothesis

from dnnbackend.arguments import suggest
from dnnbackend.conformance.check import Verdict
from dnnbackend.conformance.deviations import Deviation
from dnnbackend.conformance.report import Failure, Result
from dnnbackend.conformance.reproduce import reproducer
from dnnbackend.conformance.scope import Scope
from dnnbackend.conformance.subjects import (
    AnyCase,
    Subject,
    subject_dtypes,
    subject_named,
    subject_names,
)
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.runtime.dtypes import as_dtype
from dnnbackend.support import DnnSupport

PROFILES = {"quick": 12, "thorough": 60}  # drawn cases for each operation and type

_MAX_ROUNDS = 6
_SHRINK_SECONDS = 20

Pair = tuple[str, str]  # an operation or `compile`, and a type


def _every_pair() -> list[Pair]:
    return [(name, str(dtype)) for name in subject_names() for dtype in subject_dtypes(name)]


def _containing(pattern: str) -> list[Pair]:
    glob = f"*{pattern.lower()}*"
    found = [pair for pair in _every_pair() if fnmatch.fnmatchcase("-".join(pair).lower(), glob)]
    if not found:
        raise InvalidArgumentError(
            f"{pattern!r} selects nothing; {suggest(pattern, subject_names())}"
        )
    return found


def select(patterns: Iterable[str] = ()) -> list[Pair]:
    """The pairs whose `operation-type` contains one of the patterns. With none, all pairs."""
    chosen = {pair for pattern in patterns for pair in _containing(pattern)}
    return [pair for pair in _every_pair() if pair in chosen or not chosen]


def select_required(patterns: Iterable[str]) -> list[Pair]:
    """As `select`, but a pattern that matches whole names means only those.

    So "convolve" does not require `fused_convolve`, nor "float16" bfloat16.
    """
    every, chosen = _every_pair(), set[Pair]()
    for pattern in patterns:
        whole = [
            pair
            for pair in every
            if any(
                fnmatch.fnmatchcase(name.lower(), pattern.lower())
                for name in (*pair, "-".join(pair))
            )
        ]
        chosen.update(whole or _containing(pattern))
    return [pair for pair in every if pair in chosen]


def case_count(profile: str) -> int:
    if profile not in PROFILES:
        raise InvalidArgumentError(f"profile cannot be {profile!r}; {suggest(profile, PROFILES)}")
    return PROFILES[profile]


class _Stop(BaseException):
    """Stops hypothesis, which would treat an ordinary exception as one more failure."""


@attrs.define
class _Tally:
    subject: Subject
    deviations: Sequence[Deviation]
    announce: Callable[[AnyCase], object]
    judged: list[tuple[AnyCase, list[Verdict]]] = attrs.field(factory=list)
    failure: tuple[AnyCase, BaseException] | None = None
    seen: set[str] = attrs.field(factory=set)  # the cases that did not fail
    shrink_until: float = 0

    @property
    def supported(self) -> list[AnyCase]:
        return [case for case, found in self.judged if any(each.by_backend for each in found)]

    @property
    def unsupported(self) -> list[AnyCase]:
        return [case for case, verdicts in self.judged if not verdicts]

    def add(self, case: AnyCase) -> None:
        if self.failure and time.monotonic() > self.shrink_until:
            raise _Stop
        if (identity := self.subject.identity(case)) in self.seen:
            return
        self.announce(case)
        try:
            verdicts = self.subject.judge(case, self.deviations)
        except (Exception, SystemExit) as error:  # whatever a backend raises is its failure
            self.shrink_until = self.shrink_until or time.monotonic() + _SHRINK_SECONDS
            self.failure = case, error  # hypothesis tries only smaller ones from here on
            raise AssertionError from error
        self.seen.add(identity)
        if not self.failure:
            self.judged.append((case, verdicts))


def _draw(tally: _Tally, scope: Scope, seed: int, count: int, shrink: bool) -> None:
    phases = [hypothesis.Phase.generate]
    if shrink:
        phases.append(hypothesis.Phase.shrink)

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        phases=phases,
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(tally.subject.cases(scope))
    def conforms(case: AnyCase) -> None:
        tally.add(case)

    conforms()


def conform(
    support: DnnSupport,
    operation: str,
    dtype: str,
    *,
    cases: int = PROFILES["quick"],
    seed: int = 0,
    deviations: Sequence[Deviation] = (),
    shrink: bool = True,
    backend: str | None = None,
    announce: Callable[[AnyCase], object] = lambda case: None,
) -> Result:
    """Checks one operation, or programs, in one type. A reproducer opens `backend`."""
    subject = subject_named(support, operation)
    tally, scope = _Tally(subject, deviations, announce), Scope((as_dtype("dtype", dtype),))
    try:
        # Each further round leaves out what the backend has refused, until enough cases have run.
        for round_ in range(_MAX_ROUNDS):
            missing = cases - len(tally.supported)
            if round_ and (missing <= cases // 4 or (round_ > 2 and not tally.supported)):
                break
            for number, (share, favoured) in enumerate(subject.shares()):
                mixed = zlib.crc32(f"{seed} {operation} {dtype} {round_} {number}".encode())
                # One more, since hypothesis begins each share with the same smallest case.
                count = round(share * max(missing, min(cases, 8))) + 1
                _draw(tally, attrs.evolve(scope, favoured=favoured), mixed, count, shrink)
            if not round_:
                for case in subject.anchors(scope.dtypes[0]):
                    tally.add(case)
            scope = subject.narrowed(scope, tally.supported, tally.unsupported)
    except (Exception, _Stop):
        if tally.failure is None:
            raise
    return _result(tally, operation, dtype, backend or support.name)


def _result(tally: _Tally, operation: str, dtype: str, backend: str) -> Result:
    # Cases that the core answers alone, such as an empty batch, count as passes only if the
    # backend passed a case too.
    ran = [verdicts for _, verdicts in tally.judged if verdicts]
    own = [verdicts for verdicts in ran if any(each.by_backend for each in verdicts)]
    if all(any(each.deviation for each in verdicts) for verdicts in own):
        ran = own
    excused = [{each.deviation for each in verdicts if each.deviation} for verdicts in ran]
    worst = max(
        (each for verdicts in ran for each in verdicts), key=lambda v: v.error, default=None
    )
    failure = None
    if tally.failure:
        case, error = tally.failure
        told = str(error) if isinstance(error, AssertionError) else None
        message = told or "".join(traceback.format_exception(error, limit=-3)) + f"in {case!r}"
        if told:
            message += tally.subject.hint(case)
        failure = Failure(message, reproducer(case, backend, tally.subject.support.config))
    return Result(
        operation,
        dtype,
        passed=sum(not reasons for reasons in excused),
        unsupported=len(tally.judged) - len(ran),
        deviations=dict(collections.Counter(min(reasons) for reasons in excused if reasons)),
        runs_by_algorithm=dict(
            collections.Counter(each.algorithm for verdicts in ran for each in verdicts)
        ),
        worst_error=worst.error if worst else 0.0,
        worst_algorithm=worst.algorithm if worst and worst.error else None,
        failure=failure,
    )
