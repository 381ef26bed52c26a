"""Ranks candidates by their times: those in a tuning record, or else those that it measures."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from dnnbackend.config import Config
from dnnbackend.errors import LibraryError, OutOfMemoryError, UnsupportedError
from dnnbackend.locks import new_lock
from dnnbackend.planning.candidates import Candidate, Candidates, Refusal, Request
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.profiling import Bench, ProfileResult
from dnnbackend.planning.rulings import Ruling
from dnnbackend.planning.shipped import Shelf, place_of_shelf
from dnnbackend.planning.source import Source
from dnnbackend.planning.tuning_record import (
    TuningRecord,
    distance,
    looser_keys,
    mismatch,
    tuning_key,
)

log = logging.getLogger("dnnbackend")

_UNUSED_RECORDS_SHOWN = 4

# Two searches at once would spoil each other's timings, and might repeat the work.
_tuning = new_lock()


class Ranking(NamedTuple):
    candidates: Iterable[Candidate]
    basis: str
    times: Mapping[str, float] = {}
    record: TuningRecord | None = None  # the one that holds those times
    unused_records: Callable[[], Iterable[str]] = tuple  # lazy, since it searches the stores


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


class Tuner:
    def __init__(
        self, source: Source, candidates: Candidates, plan_of: Callable[[Candidate, Request], Plan]
    ) -> None:
        self._source, self._candidates, self._plan_of = source, candidates, plan_of

    def rank(self, request: Request) -> Ranking:
        if ranking := self._stored(request):
            return ranking
        has_choice = request.problem.op.reserve != "reads"  # a reserve is tied to one algorithm
        if request.tunes and has_choice and (ranking := self._tuned(request)):
            return ranking
        return Ranking(
            self._candidates.all(request),
            "the first in the backend's ranking",
            unused_records=lambda: self._unused(request),
        )

    def find(self, request: Request, values: Mapping[str, Any]) -> list[ProfileResult]:
        """Times the candidates, whatever is stored."""
        with _tuning:
            return self._time(request, set(self._candidates.names(request)), values)[0]

    def _by_time(self, request: Request, results: Iterable[ProfileResult], basis: str) -> Ranking:
        times = {result.algorithm: result.time for result in results}
        return Ranking(_fastest_first(self._candidates.all(request), times), basis, times)

    def _key(self, request: Request) -> Any:
        source = self._source
        return tuning_key(
            request.problem, source.name, source.version, source.device.name, request.config
        )

    # Stored times

    @property
    def _shelves(self) -> tuple[Shelf, ...]:
        return self._source.tuning_store, *self._source._shipped_tuning

    def _stored(self, request: Request) -> Ranking | None:
        key = self._key(request)
        for shelf, record in self._nearest_first(key):
            if self._objection(record, key, request) is None:
                is_own = shelf is self._source.tuning_store
                basis = f"the fastest in {'the tuning store' if is_own else place_of_shelf(shelf)}"
                if record.key != key:
                    basis += ", under looser settings"
                return self._by_time(request, record.results, basis)._replace(record=record)
        return None

    def _nearest_first(self, key: Any) -> Iterator[tuple[Shelf, TuningRecord]]:
        """The records for this very key, and then those that may be for looser settings."""
        exact = ((shelf, key) for shelf in self._shelves)
        looser = (
            (shelf, other) for shelf in self._shelves for other in looser_keys(key, shelf.keys_like)
        )
        for shelf, each in itertools.chain(exact, looser):
            if record := shelf.get(each):
                yield shelf, record

    def _objection(self, record: TuningRecord, key: Any, request: Request) -> str | None:
        """Why a record of the request's problem does not apply, if it does not."""
        if reason := mismatch(record.key, key):
            return reason
        if request.tunes and (reason := record.shortfall(request.config)):
            return reason
        timed = {result.algorithm for result in record.results}
        if timed.isdisjoint(self._candidates.names(request)):
            return "none of the algorithms that it timed is on offer and allowed"
        # The runner-up is no substitute: candidates that were far behind were timed only roughly.
        if record.key != key and (reason := self._winner_ruled_out(record, request)):
            return f"it is for looser settings, and its winner is ruled out here: {reason}"
        # Immediate mode does not ask this, so a release that adds runners keeps shipped winners.
        if request.tunes and (new := set(self._candidates.names(request)) - record.candidates):
            return f"it predates the candidate {min(new)}"
        return None

    def _winner_ruled_out(self, record: TuningRecord, request: Request) -> str | None:
        winner, limit = record.results[0], request.scratch_limit
        if limit is not None and winner.scratch_bytes > limit:
            return f"{winner.algorithm} took {winner.scratch_bytes:,} bytes of scratch"
        return self._ruled_out(winner.algorithm, request, record.key["settings"])

    def _ruled_out(self, name: str, request: Request, looser: Any) -> str | None:
        """Why an algorithm, with any steps, cannot run as it did under looser settings."""
        named = (each for each in self._candidates.all(request) if each.runner.name == name)
        if (candidate := next(named, None)) is None:
            return f"{name} is not on offer"
        if isinstance(candidate.estimate, Refusal):
            return f"{name}: {candidate.estimate.reason}"
        for step in dict.fromkeys(candidate.steps):
            if reason := self._ruled_out(self._chosen_under(looser, step), step, looser):
                return f"{name}'s step {reason}"
        return None

    def _chosen_under(self, looser: Any, step: Request) -> str:
        """The algorithm that a step of a feasible lowering had under looser settings."""
        key = {**self._key(step), "settings": looser}
        for shelf in self._shelves:
            if (record := shelf.get(key)) and record.results:
                return record.results[0].algorithm
        config, refusal = Config(**looser), self._candidates.refusal
        then = attrs.evolve(step, ruling=Ruling(config), scratch_limit=config.scratch_limit)

        def was_allowed(each: Candidate) -> bool:
            is_newly_refused = refusal(each.runner, step) and not refusal(each.runner, then)
            return each.is_feasible or bool(is_newly_refused and not each.hooks_refusal)

        return next(filter(was_allowed, self._candidates.all(step))).runner.name

    def _unused(self, request: Request) -> list[str]:
        """For each record of the request's problem that does not apply, why."""
        key, found = self._key(request), []
        for shelf in self._shelves:
            for record in filter(None, map(shelf.get, shelf.keys_like(key))):
                if reason := self._objection(record, key, request):
                    found.append((distance(record.key, key), f"{place_of_shelf(shelf)}: {reason}"))
        nearest = dict.fromkeys(text for _, text in sorted(found))
        return list(nearest)[:_UNUSED_RECORDS_SHOWN]

    # Measured times

    def _tuned(self, request: Request) -> Ranking | None:
        names = set(self._candidates.names(request))
        # A step has fewer candidates than any outer search of the same problem. So with them in
        # the claim, two ranks cannot each hold what the other's step needs.
        search = [self._key(request), sorted(names)]
        try:
            with _tuning, self._source.tuning_store.claim(search):
                if ranking := self._stored(request):  # another thread or rank was quicker
                    return ranking
                results, record = self._time(request, names, {})
        except OutOfMemoryError as error:
            log.warning("%s cannot time %s: %s", self._source.name, request.problem, error)
            return None
        if not results:
            return None
        ranking = self._by_time(request, results, "the fastest found")
        return ranking._replace(record=record, unused_records=lambda: self._unused(request))

    def _time(
        self, request: Request, names: set[str], values: Mapping[str, Any]
    ) -> tuple[list[ProfileResult], TuningRecord | None]:
        """Times the candidates and stores the results. With only one name, it does neither."""
        problem, config = request.problem, request.config
        if len(names) < 2:
            return [], None
        source, results = self._source, list[ProfileResult]()
        had_memory, cut_short_at = True, None
        with Bench(problem, source.device, source.allocator, values) as bench:
            try:
                source._with_rule_settings(config).search(
                    problem, bench.call(), config.exhaustive_search
                )
            except (UnsupportedError, LibraryError) as error:
                log.warning("%s could not search for %s: %s", source.name, problem, error)
            limit = math.inf if config.find_time_limit is None else config.find_time_limit
            deadline = time.monotonic() + limit
            for candidate in list(self._candidates.feasible(request)):
                names.add(name := candidate.runner.name)  # a search may add to the list
                if results and time.monotonic() >= deadline:
                    cut_short_at = limit
                    continue
                try:
                    plan = self._plan_of(candidate, request)
                    best = min((result.time for result in results), default=math.inf)
                    results.append(bench.profile(plan, best, deadline))
                except (UnsupportedError, OutOfMemoryError, LibraryError) as error:
                    cause = error.__cause__ if isinstance(error, UnsupportedError) else error
                    had_memory = had_memory and not isinstance(cause, OutOfMemoryError)
                    level = logging.WARNING if isinstance(error, LibraryError) else logging.DEBUG
                    log.log(level, "%s cannot time %s: %s", source.name, name, error)
        results.sort(key=lambda result: result.time)
        # Do not store results if a candidate ran out of memory: the ranking is incomplete.
        if not (results and had_memory):
            return results, None
        store, key = source.tuning_store, self._key(request)
        record = TuningRecord(
            key, tuple(results), frozenset(names), config.exhaustive_search, cut_short_at
        ).merged_into(store.get(key))
        store.put(record)
        return results, record
