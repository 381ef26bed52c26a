"""Chooses among the candidates, by their ranking or by timing them, and remembers the choice."""

import functools
import itertools
import logging
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import attrs

from dnnbackend.arguments import as_instance, suggest
from dnnbackend.config import Config
from dnnbackend.errors import InvalidArgumentError, LibraryError, OutOfMemoryError, UnsupportedError
from dnnbackend.locks import new_lock
from dnnbackend.ops.problem import INDEX_LIMIT, Problem
from dnnbackend.planning import capturing
from dnnbackend.planning.candidates import Candidate, Candidates, Refusal, Request, with_steps
from dnnbackend.planning.choice import FOR_TIMING, Choice
from dnnbackend.planning.compiled import Compiled
from dnnbackend.planning.plan import Context, Plan
from dnnbackend.planning.profiling import Bench, ProfileResult
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.planning.shortcut import shortcut
from dnnbackend.planning.steps import launch_steps, scratch_for_steps
from dnnbackend.planning.tuning_record import TuningRecord, tuning_key
from dnnbackend.planning.tuning_store import TuningStore
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device

_Result = TypeVar("_Result")

PLAN_CACHE_ENTRIES = 1024

log = logging.getLogger("dnnbackend")

# Two searches at once would spoil each other's timings, and might repeat the work.
_tuning = new_lock()
_warnings_given: set[str] = set()


class Source(Protocol):
    """What the planner needs of a backend."""

    config: Config
    device: Device
    allocator: Allocator
    tuning_store: TuningStore

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str: ...

    def _for_planning(self, function: Callable[..., _Result]) -> Callable[..., _Result]: ...

    def offered_runners(self, problem: Problem) -> Iterable[Runner]: ...

    def search(self, problem: Problem, call: Call, exhaustive: bool) -> None: ...

    def plan_on_host(self, problem: Problem) -> Plan: ...


class _Ranking(NamedTuple):
    candidates: Iterable[Candidate]
    basis: str
    times: Mapping[str, float] = {}


def _fastest_first(
    candidates: Iterable[Candidate], times: Mapping[str, float]
) -> Iterator[Candidate]:
    """Yields the winner as soon as it appears, so that listing the rest can be skipped."""
    winner, others = min(times, key=times.__getitem__), []
    for candidate in candidates:
        if candidate.runner.name == winner:
            yield candidate
        else:
            others.append(candidate)
    yield from sorted(others, key=lambda each: times.get(each.runner.name, math.inf))


def _size_notes(problem: Problem) -> Iterator[str]:
    for name, spec in problem.operands.items():
        if spec.span >= INDEX_LIMIT:
            yield (
                f"{name} spans {spec.span:,} elements, and vendors' kernels count fewer than "
                f"{INDEX_LIMIT:,}; only a batch can be cut into slices"
            )


def _with_reasons(lines: list[str], refused: Mapping[str, str]) -> str:
    return "\n  ".join([*lines, *(f"{name}: {reason}" for name, reason in refused.items())])


def _warn_once(compiled: Compiled) -> None:
    if (warning := compiled.warning) and warning not in _warnings_given:
        _warnings_given.add(warning)
        warnings.warn(f"{warning} (first for {compiled.problem})", RuntimeWarning, stacklevel=2)


class Planner:
    """`wrap_launch`, if given, wraps the launch of each plan that is not a lowering's step."""

    def __init__(
        self, source: Source, wrap_launch: Callable[[Problem, Launch], Launch] | None = None
    ) -> None:
        self.backend, self.config = source.name, source.config
        self.device, self.allocator = source.device, source.allocator
        self._source, self._wrap_launch = source, wrap_launch
        self._context = Context(self.device, self.allocator, self.config, self.plan)
        self._candidates = Candidates(
            self.backend,
            source.offered_runners,
            lambda problem: source.plan_on_host(problem).compiled,
            self.device,
            self.config,
        )
        self._cached = functools.lru_cache(PLAN_CACHE_ENTRIES)(source._for_planning(self._choose))

    def _request(self, problem: Problem, algorithm: str | None = None) -> Request:
        config = self.config
        tunes, may_use_host = config.algorithm_mode == "find", config.host_fallback
        return Request(problem, config.scratch_limit, algorithm, tunes, may_use_host=may_use_host)

    def plan(
        self,
        problem: Problem,
        algorithm: str | None = None,
        *,
        scratch_limit: int | None = None,
        may_use_host: bool = False,
    ) -> Plan:
        """The keywords are for a call that is short of memory, and so must not start tuning.

        Such a call may move work to the host only if its first plan used the host already.
        """
        if (origin := problem.required_origin) and origin.backend != self.backend:
            raise InvalidArgumentError(f"forward ran on {origin.backend}, not on {self.backend}")
        if scratch_limit is not None:
            return self._plan(
                Request(problem, scratch_limit, may_use_host=may_use_host, short_of_memory=True)
            )
        if algorithm is not None:
            as_instance("algorithm", algorithm, str)
        return self._plan(self._request(problem, algorithm))

    def runners(self, problem: Problem) -> list[Runner]:
        """The choices in order of preference. Nothing is compiled, so one may still refuse."""
        request = self._request(problem)
        winner = self._plan(request).algorithm if self.config.best_algorithm_only else None

        def allowed(candidates: Iterable[Candidate]) -> list[Runner]:
            estimates = (each.estimate for each in candidates if winner in (None, each.runner.name))
            return [each for each in estimates if isinstance(each, Runner)]

        def listed() -> list[Runner]:
            ranked = self._rank(attrs.evolve(request, tunes=False)).candidates
            return allowed(ranked) or allowed(self._candidates.using_host(request))

        return self._source._for_planning(listed)()

    def find(self, problem: Problem, values: Mapping[str, Any]) -> list[ProfileResult]:
        capturing.refuse_planning(problem)
        request = attrs.evolve(self._request(problem), tunes=True)
        with _tuning:
            results = self._source._for_planning(self._find)(request, values)
        if not results:
            results = [self._plan(self._request(problem)).profile(**values)]
        return results[:1] if self.config.best_algorithm_only else results

    def clear(self) -> None:
        self._cached.cache_clear()

    # Choosing

    def _plan(self, request: Request) -> Plan:
        try:
            outcome = self._cached(request)
        except LibraryError as error:
            error.problem = error.problem or request.problem
            raise
        if isinstance(outcome, Refusal):
            raise UnsupportedError(outcome.reason)
        return outcome

    def _choose(self, request: Request) -> Plan | Refusal:
        """It returns a refusal rather than raising, so that the cache keeps refusals too."""
        problem = request.problem
        capturing.refuse_planning(problem)
        pinned = None if problem.is_empty else request.algorithm
        ranking = (
            _Ranking(self._candidates.all(request), "pinned") if pinned else self._rank(request)
        )
        refused: dict[str, str] = {}
        has_own = False
        demoted: list[Candidate] = []
        using_host = self._candidates.using_host(request)
        for candidate in itertools.chain(ranking.candidates, demoted, using_host):
            name = candidate.runner.name
            has_own |= candidate.recipe is None and not candidate.is_host_fallback
            if pinned not in (None, name):
                continue
            try:
                runner, steps = self._prepared(candidate, request)
            except UnsupportedError as error:
                refused[name] = str(error).partition("\n")[0]
                continue
            seconds = ranking.times.get(name)
            if seconds is not None:  # a measured time overrules the backend's guess
                runner = attrs.evolve(runner, last_resort=False)
            uses_host = any(step.compiled.uses_host for step in steps)
            if runner.last_resort and not (candidate.is_last_resort or uses_host):
                # A step's better runners refused when compiled, so try the other candidates first.
                demoted.append(attrs.evolve(candidate, estimate=runner))
                continue
            if candidate.is_host_fallback:
                message = f"the {self.backend} backend cannot run {problem}; it runs on the host"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            reasons = functools.partial(self._reasons, request, name, refused, ranking.times)
            choice = Choice(ranking.basis, pinned is not None, seconds, reasons)
            if request.is_step:
                return self._assemble(problem, runner, steps, choice)
            if self._wrap_launch and runner.launch:
                runner = attrs.evolve(runner, launch=self._wrap_launch(problem, runner.launch))
            plan = self._assemble(problem, runner, steps, choice)
            if not pinned:
                _warn_once(plan.compiled)
            if log.isEnabledFor(logging.INFO):
                log.info("%s planned %s", self.backend, plan.explain())
            return plan
        return self._why_not(request, pinned, refused, has_own)

    def _prepared(self, candidate: Candidate, request: Request) -> tuple[Runner, tuple[Plan, ...]]:
        """Compiles a candidate, and gives it with its steps' plans; or raises UnsupportedError."""
        if candidate.is_host_fallback:  # its own setting allows it, whatever the others say
            return candidate.runner.prepared(), ()
        # Check the estimate first, so as not to compile half of a lowering that cannot finish.
        if isinstance(candidate.estimate, Refusal):
            raise UnsupportedError(candidate.estimate.reason)
        if (recipe := candidate.recipe) is None:
            runner = candidate.runner.prepared()
            steps = runner.steps
        else:
            steps = tuple(self._plan(step) for step in candidate.steps)
            compiled = [step.compiled for step in steps]
            runner = attrs.evolve(
                with_steps(candidate.runner, compiled),
                launch=launch_steps(recipe.steps, compiled, recipe.temporary_bytes),
                scratch_for=scratch_for_steps(compiled, recipe.temporary_bytes),
            )
        if refusal := self._candidates.refusal(runner, request):
            raise UnsupportedError(refusal.reason)
        return runner, steps

    def _assemble(
        self, problem: Problem, runner: Runner, steps: tuple[Plan, ...], choice: Choice
    ) -> Plan:
        below = tuple(step.compiled for step in steps)
        compiled = Compiled.of(problem, runner, below, self.backend, self.device)
        fast_path = shortcut(problem, runner, self.device, self.allocator)
        return Plan(compiled, choice, steps, fast_path, self._context)

    def _why_not(
        self, request: Request, pinned: str | None, refused: Mapping[str, str], has_own: bool
    ) -> Refusal:
        """Why there is no plan. Pinning a name that is not on offer is the caller's error."""
        problem = request.problem
        if pinned is not None and not refused:
            offered = list(self._candidates.all(attrs.evolve(request, algorithm=None)))
            refused = {c.runner.name: c.hooks_refusal.reason for c in offered if c.hooks_refusal}
            if others := [each.runner.name for each in offered if not each.hooks_refusal]:
                text = (
                    f"algorithm {pinned!r} is not offered for {problem}; {suggest(pinned, others)}"
                )
                raise InvalidArgumentError(_with_reasons([text], refused))
        lines = [f"the {self.backend} backend cannot run {problem}", *_size_notes(problem)]
        if pinned is None and not has_own:
            lines.append(f"{problem.FAMILY}_runners offers nothing for it")
        return Refusal(_with_reasons(lines, refused))

    def _reasons(
        self, request: Request, chosen: str, refused: Mapping[str, str], times: Mapping[str, float]
    ) -> dict[str, str]:
        """Why each other candidate was passed over. This lists those after the winner too."""
        reasons = dict(refused)
        if request.algorithm is None and not request.is_step:
            listed = self._source._for_planning(lambda: list(self._candidates.all(request)))
            for candidate in listed():
                name = candidate.runner.name
                if isinstance(candidate.estimate, Refusal):
                    reason = candidate.estimate.reason
                elif name in times:
                    reason = f"takes {times[name] * 1e6:,.1f} us"
                else:
                    reason = "was not timed" if times else "ranks lower"
                reasons.setdefault(name, reason)
        reasons.pop(chosen, None)
        return reasons

    # Ranking

    def _key(self, problem: Problem) -> Any:
        return tuning_key(
            problem, self.backend, self._source.version, self.device.name, self.config
        )

    def _names(self, request: Request) -> Iterator[str]:
        return (each.runner.name for each in self._candidates.feasible(request))

    def _stored(self, request: Request) -> TuningRecord | None:
        """The tuning record, if one of the algorithms that it timed is still on offer.

        In find mode it must also have seen every candidate. Immediate mode does not ask that, so a
        release that adds runners keeps the winners of a shipped store.
        """
        record = self._source.tuning_store.get(self._key(request.problem))
        if record is None or (request.tunes and not record.satisfies(self.config)):
            return None
        timed = {result.algorithm for result in record.results}
        if not request.tunes:
            return None if timed.isdisjoint(self._names(request)) else record
        names = set(self._names(request))
        return record if timed & names and names <= record.candidates else None

    def _rank(self, request: Request) -> _Ranking:
        problem, record = request.problem, self._stored(request)
        results, basis = list(record.results) if record else [], "the fastest in the tuning store"
        has_choice = problem.op.reserve != "reads"  # a reserve is tied to one algorithm
        if request.tunes and has_choice and not record:
            try:
                with _tuning:
                    if record := self._stored(request):  # another thread was quicker
                        results = list(record.results)
                    else:
                        results, basis = self._find(request, {}), "the fastest found"
            except OutOfMemoryError as error:
                log.warning("%s cannot time %s: %s", self.backend, problem, error)
        if not results:
            return _Ranking(self._candidates.all(request), "the first in the backend's ranking")
        times = {result.algorithm: result.time for result in results}
        return _Ranking(_fastest_first(self._candidates.all(request), times), basis, times)

    def _find(self, request: Request, values: Mapping[str, Any]) -> list[ProfileResult]:
        """Times the candidates and stores the results. With only one, it does neither."""
        problem, config, names = request.problem, self.config, set(self._names(request))
        if len(names) < 2:
            return []
        results: list[ProfileResult] = []
        had_memory, cut_short_at = True, None
        with Bench(problem, self.device, self.allocator, values) as bench:
            try:
                self._source.search(problem, bench.call(), config.exhaustive_search)
            except (UnsupportedError, LibraryError) as error:
                log.warning("%s could not search for %s: %s", self.backend, problem, error)
            limit = math.inf if config.find_time_limit is None else config.find_time_limit
            deadline = time.monotonic() + limit
            for candidate in list(self._candidates.feasible(request)):
                names.add(name := candidate.runner.name)  # a search may add to the list
                if results and time.monotonic() >= deadline:
                    cut_short_at = limit
                    continue
                try:
                    runner, steps = self._prepared(candidate, request)
                    best = min((result.time for result in results), default=math.inf)
                    plan = self._assemble(problem, runner, steps, FOR_TIMING)
                    results.append(bench.profile(plan, best, deadline))
                except (UnsupportedError, OutOfMemoryError, LibraryError) as error:
                    cause = error.__cause__ if isinstance(error, UnsupportedError) else error
                    had_memory = had_memory and not isinstance(cause, OutOfMemoryError)
                    level = logging.WARNING if isinstance(error, LibraryError) else logging.DEBUG
                    log.log(level, "%s cannot time %s: %s", self.backend, name, error)
        results.sort(key=lambda result: result.time)
        # Do not store results if a candidate ran out of memory: the ranking is incomplete.
        if results and had_memory:
            store, key = self._source.tuning_store, self._key(problem)
            record = TuningRecord(
                key, tuple(results), frozenset(names), config.exhaustive_search, cut_short_at
            )
            store.put(record.merged_into(store.get(key)))
        return results
