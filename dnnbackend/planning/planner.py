"""Chooses among the candidates, by their ranking or by timing them, and remembers the choice."""

import functools
import itertools
import logging
import math
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import attrs

from dnnbackend.arguments import as_instance, suggest
from dnnbackend.config import Config
from dnnbackend.driver.recording import recorded
from dnnbackend.errors import InvalidArgumentError, LibraryError, OutOfMemoryError, UnsupportedError
from dnnbackend.locks import new_lock
from dnnbackend.ops.problem import INDEX_LIMIT, Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.planning import capturing, host_fallback
from dnnbackend.planning.candidates import Candidate, Candidates, Request, with_steps
from dnnbackend.planning.plan import Choice, Plan
from dnnbackend.planning.profiling import Bench, ProfileResult
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.planning.tuning_record import TuningRecord, tuning_key
from dnnbackend.planning.tuning_store import TuningStore
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device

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
    """The winner comes as soon as it is listed, so that the rest need not be."""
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


def _warn_once(plan: Plan) -> None:
    if plan.warning and plan.warning not in _warnings_given:
        _warnings_given.add(plan.warning)
        warnings.warn(f"{plan.warning} (first for {plan.problem})", RuntimeWarning, stacklevel=2)


class Planner:
    def __init__(self, source: Source) -> None:
        self.backend, self.config = source.name, source.config
        self.device, self.allocator = source.device, source.allocator
        self._source = source
        self.captured: set[Plan] = set()  # a framework's graphs may launch these at any time
        self._candidates = Candidates(
            self.backend, source.offered_runners, self.device, self.config
        )
        self._cached = functools.lru_cache(PLAN_CACHE_ENTRIES)(self.device.bound(self._choose))

    def _request(self, problem: Problem, algorithm: str | None = None) -> Request:
        tunes = self.config.algorithm_mode == "find"
        return Request(problem, self.config.scratch_limit, algorithm, tunes)

    def plan(self, problem: Problem, algorithm: str | None = None) -> Plan:
        if algorithm is not None:
            as_instance("algorithm", algorithm, str)
        return self._plan(self._request(problem, algorithm))

    def plan_within(self, problem: Problem, scratch_limit: int) -> Plan:
        """For a call that is short of memory, and so must not start tuning."""
        return self._plan(Request(problem, scratch_limit, short_of_memory=True))

    def runners(self, problem: Problem) -> list[Runner]:
        """The choices in order of preference. Nothing is compiled, so one may yet refuse."""
        request = self._request(problem)
        winner = self._plan(request).algorithm if self.config.best_algorithm_only else None

        def listed() -> list[Runner]:
            ranked = self._rank(attrs.evolve(request, tunes=False)).candidates
            estimates = (each.estimate for each in ranked if winner in (None, each.runner.name))
            runners = [each for each in estimates if isinstance(each, Runner)]
            return runners or [each.runner for each in self._fallback(request)]

        return self.device.bound(listed)()

    def find(self, problem: Problem, values: Mapping[str, Any]) -> list[ProfileResult]:
        capturing.refuse_planning(problem)
        request = attrs.evolve(self._request(problem), tunes=True)
        with _tuning:
            results = self.device.bound(self._find)(request, values)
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
        if isinstance(outcome, str):
            raise UnsupportedError(outcome)
        return outcome

    def _choose(self, request: Request) -> Plan | str:
        """The plan, or why there is none: a refusal is worth remembering too."""
        problem = request.problem
        capturing.refuse_planning(problem)
        pinned = None if problem.is_empty else request.algorithm
        ranking = (
            _Ranking(self._candidates.all(request), "pinned") if pinned else self._rank(request)
        )
        refused: dict[str, str] = {}
        has_own = False
        put_off: list[Candidate] = []
        for candidate in itertools.chain(ranking.candidates, put_off, self._fallback(request)):
            name = candidate.runner.name
            has_own |= candidate.recipe is None and name != host_fallback.NAME
            if pinned not in (None, name):
                continue
            try:
                runner = self._prepared(candidate, request)
            except UnsupportedError as error:
                refused[name] = str(error).partition("\n")[0]
                continue
            if runner.last_resort and not (candidate.is_last_resort or name in ranking.times):
                # A step's better runners refused when they were compiled.
                put_off.append(candidate._replace(estimate=runner))
                continue
            if name == host_fallback.NAME:
                message = f"the {self.backend} backend cannot run {problem}; it runs on the host"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            reasons = functools.partial(self._reasons, request, name, refused, ranking.times)
            choice = Choice(ranking.basis, pinned is not None, ranking.times.get(name), reasons)
            if self.config.log_commands and runner.launch and not request.is_step:
                runner = attrs.evolve(runner, launch=recorded(problem, runner.launch))
            plan = Plan(self, problem, runner, choice)
            if not (request.is_step or pinned):
                _warn_once(plan)
            if not request.is_step and log.isEnabledFor(logging.INFO):
                log.info("%s planned %s", self.backend, plan.explain())
            return plan
        return self._why_not(request, pinned, refused, has_own)

    def _why_not(
        self, request: Request, pinned: str | None, refused: Mapping[str, str], has_own: bool
    ) -> str:
        """Why there is no plan. A pinned name that nothing has is the caller's error."""
        problem = request.problem
        if pinned is not None and not refused:
            offered = list(self._candidates.all(attrs.evolve(request, algorithm=None)))
            refused = {each.runner.name: str(each.estimate) for each in offered if each.is_refusal}
            if others := [each.runner.name for each in offered if not each.is_refusal]:
                text = (
                    f"algorithm {pinned!r} is not offered for {problem}; {suggest(pinned, others)}"
                )
                raise InvalidArgumentError(_with_reasons([text], refused))
        lines = [f"the {self.backend} backend cannot run {problem}", *_size_notes(problem)]
        if pinned is None and not has_own:
            lines.append(f"{problem.FAMILY}_runners offers nothing for it")
        return _with_reasons(lines, refused)

    def _fallback(self, request: Request) -> list[Candidate]:
        problem = request.problem
        allowed = self.config.host_fallback and not (request.is_step or request.short_of_memory)
        if allowed and self._candidates.may_follow(problem, host_fallback.NAME):
            runner = host_fallback.fallback_runner(problem, self._source.plan_on_host)
            return [Candidate(runner, runner)]
        return []

    def _prepared(self, candidate: Candidate, request: Request) -> Runner:
        if candidate.runner.name == host_fallback.NAME:  # it has a setting of its own
            return candidate.runner.prepared()
        # Looking first spares compiling the early steps of a lowering that cannot finish.
        if isinstance(candidate.estimate, str):
            raise UnsupportedError(candidate.estimate)
        if candidate.recipe is None:
            runner = candidate.runner.prepared()
        else:
            plans = tuple(self._plan(step) for step in candidate.steps)
            runner = attrs.evolve(
                with_steps(candidate.runner, plans),
                launch=candidate.recipe.launch(plans),
                scratch_for=candidate.recipe.scratch_for(plans),
                steps=plans,
            )
        if reason := self._candidates.objection(runner, request):
            raise UnsupportedError(reason)
        return runner

    def _reasons(
        self, request: Request, chosen: str, refused: Mapping[str, str], times: Mapping[str, float]
    ) -> dict[str, str]:
        """Why each other candidate was passed over. Choosing never looked past the winner."""
        reasons, unranked = dict(refused), "was not timed" if times else "ranks lower"
        if request.algorithm is None and not request.is_step:
            for runner, estimate, *_ in self.device.bound(list)(self._candidates.all(request)):
                timed = (
                    f"takes {times[runner.name] * 1e6:,.1f} us" if runner.name in times else None
                )
                reason = estimate if isinstance(estimate, str) else timed or unranked
                reasons.setdefault(runner.name, reason)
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
        """A record holds while one of its timed algorithms is on offer.

        Find mode also wants it to have seen every candidate. Immediate mode does not, so that a
        release with new runners keeps the winners of a shipped store.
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
        # An RNN's backward pass has no choice but its forward's algorithm.
        is_bound = isinstance(problem, RnnProblem) and problem.kind == "backward"
        if request.tunes and not (record or is_bound):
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
        """Times the candidates and stores the results. A lone candidate needs neither."""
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
                    runner = self._prepared(candidate, request)
                    best = min((result.time for result in results), default=math.inf)
                    plan = Plan(self, problem, runner, Choice("timing", True))
                    results.append(bench.profile(plan, best, deadline))
                except (UnsupportedError, OutOfMemoryError, LibraryError) as error:
                    cause = error.__cause__ if isinstance(error, UnsupportedError) else error
                    had_memory = had_memory and not isinstance(cause, OutOfMemoryError)
                    level = logging.WARNING if isinstance(error, LibraryError) else logging.DEBUG
                    log.log(level, "%s cannot time %s: %s", self.backend, name, error)
        results.sort(key=lambda result: result.time)
        # A winner for want of memory would go on winning when there is plenty.
        if results and had_memory:
            store, key = self._source.tuning_store, self._key(problem)
            record = TuningRecord(
                key, tuple(results), frozenset(names), config.exhaustive_search, cut_short_at
            )
            store.put(record.merged_into(store.get(key)))
        return results
