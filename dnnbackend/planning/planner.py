"""Chooses among the candidates, by a rule, times or the ranking, and remembers the choice."""

import functools
import itertools
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from dnnbackend.arguments import as_choice, as_instance, suggest
from dnnbackend.errors import InvalidArgumentError, LibraryError, UnsupportedError
from dnnbackend.ops.problem import INDEX_LIMIT, Problem
from dnnbackend.planning import capturing
from dnnbackend.planning.candidates import Candidate, Candidates, Refusal, Request, with_steps
from dnnbackend.planning.choice import FOR_TIMING, Choice
from dnnbackend.planning.compiled import Compiled
from dnnbackend.planning.plan import Context, Plan
from dnnbackend.planning.preferences import Preferences
from dnnbackend.planning.profiling import ProfileResult
from dnnbackend.planning.rulings import Ruling, Rulings
from dnnbackend.planning.runner import Launch, Runner
from dnnbackend.planning.shortcut import shortcut
from dnnbackend.planning.source import Source
from dnnbackend.planning.steps import launch_steps, scratch_for_steps
from dnnbackend.planning.tuner import Ranking, Tuner
from dnnbackend.runtime import captures
from dnnbackend.runtime.spec import Layout

PLAN_CACHE_ENTRIES = 1024

log = logging.getLogger("dnnbackend")

_warnings_given: set[str] = set()


class Forecast(NamedTuple):
    launches: tuple[Problem, ...]  # what the backend's own runners would get, below any lowerings
    is_last_resort: bool
    is_preferred: bool  # whether it, or a step of it, has an algorithm that a rule asks for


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
        self._rulings = Rulings(self.config, self.backend, source._rules_hosts.names)
        self._candidates = Candidates(source, self._rulings)
        self._tuner = Tuner(source, self._candidates, self._for_timing)
        self._preferences = Preferences(self._candidates, self._tuner)
        self._cached = functools.lru_cache(PLAN_CACHE_ENTRIES)(source._for_planning(self._choose))

    def _request(self, problem: Problem, algorithm: str | None = None) -> Request:
        """Under the general settings. Rules apply behind the cache, so a hit never reads them."""
        config, tunes = self.config, self.config.algorithm_mode == "find"
        return Request(
            problem,
            self._rulings.none,
            config.scratch_limit,
            algorithm,
            tunes,
            may_use_host=config.host_fallback,
        )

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
            lean = Request(
                problem,
                self._rulings.none,
                scratch_limit,
                may_use_host=may_use_host and self.config.host_fallback,
                short_of_memory=True,
            )
            return self._plan(lean)
        if algorithm is not None:
            as_instance("algorithm", algorithm, str)
        return self._plan(self._request(problem, algorithm))

    def runners(self, problem: Problem) -> list[Runner]:
        """The choices in order of preference. Nothing is compiled, so one may still refuse."""
        request = self._candidates.ruled(self._request(problem))
        winner = self.plan(problem).algorithm if self.config.best_algorithm_only else None

        def allowed(candidates: Iterable[Candidate]) -> list[Runner]:
            estimates = (each.estimate for each in candidates if winner in (None, each.runner.name))
            return [each for each in estimates if isinstance(each, Runner)]

        def listed() -> list[Runner]:
            ranked = self._tuner.rank(attrs.evolve(request, tunes=False)).candidates
            ranked = sorted(ranked, key=lambda each: request.ruling.rank_of(each.runner.name))
            return allowed(ranked) or allowed(self._candidates.using_host(request))

        return self._source._for_planning(listed)()

    def forecast(self, problem: Problem) -> Forecast | None:
        """What `plan` would choose, without compiling or timing. None if the device has nothing."""
        return self._source._for_planning(self._forecast)(self._untimed(problem))

    def has_own_runner(self, problem: Problem) -> bool:
        """Whether the backend offers any runner for it that the settings allow."""
        return self._source._for_planning(self._candidates.has_own)(self._untimed(problem))

    def preferred_layout(self, problem: Problem) -> Layout | None:
        """The backend's, under the settings of the problem's rule."""
        ruling = self.ruling(problem)
        source = self._source._with_rule_settings(ruling.config)
        if ruling.run_on or (layout := source.preferred_layout(problem)) is None:
            return None
        return as_choice("what preferred_layout returns", layout, Layout)

    def ruling(self, problem: Problem) -> Ruling:
        return self._rulings.of(problem, self._rulings.none)

    def plan_as_step(self, problem: Problem, may_tune: bool = True) -> Plan:
        """As `plan`, for a problem that no caller stated. On the host it has copies."""
        self._source._open()  # a program outlives its backend, and may then ask for a copy
        request = self._candidates.ruled(attrs.evolve(self._request(problem), is_step=True))
        return self._plan(request if may_tune else attrs.evolve(request, tunes=False))

    def _untimed(self, problem: Problem) -> Request:
        return attrs.evolve(self._candidates.ruled(self._request(problem)), tunes=False)

    def _forecast(self, request: Request) -> Forecast | None:
        rankings = self._preferences.rankings(attrs.evolve(request, tunes=False), None)
        candidates = (each for ranking, _ in rankings for each in ranking.candidates)
        best = next((each for each in candidates if each.is_feasible), None)
        if best is None or best.is_host_fallback:
            return None
        is_preferred = request.ruling.prefers(best.runner.name)
        if best.recipe is None:
            return Forecast((request.problem,), best.is_last_resort, is_preferred)
        launches: list[Problem] = []
        for step in best.steps:
            if (below := self._forecast(step)) is None:
                return None
            launches += below.launches
            is_preferred |= below.is_preferred
        return Forecast(tuple(launches), best.is_last_resort, is_preferred)

    def find(self, problem: Problem, values: Mapping[str, Any]) -> list[ProfileResult]:
        capturing.refuse_planning(problem)
        request = attrs.evolve(self._candidates.ruled(self._request(problem)), tunes=True)
        results = self._source._for_planning(self._tuner.find)(request, values)
        if not results:
            results = [self._plan(self._request(problem)).profile(**values)]
        return results[:1] if self.config.best_algorithm_only else results

    def clear(self) -> None:
        self._cached.cache_clear()

    # Choosing

    def _plan(self, request: Request) -> Plan:
        if captures.tracers and captures.tracer():
            with captures.traced_by(None):  # timing and cross-checks launch for real
                return self._plan(request)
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
        if not request.is_step:  # a step's rule was applied when its lowering was listed
            request = self._candidates.ruled(request)
        pinned = None if problem.is_empty else request.algorithm
        refused: dict[str, str] = {}
        has_own = False
        for ranking, is_named in self._preferences.rankings(request, pinned):
            demoted: list[Candidate] = []
            for candidate in itertools.chain(ranking.candidates, demoted):
                name = candidate.runner.name
                has_own |= candidate.recipe is None and not candidate.is_host_fallback
                if pinned not in (None, name):
                    continue
                try:
                    runner, steps = self._prepared(candidate, request)
                except UnsupportedError as error:
                    refused[name] = str(error).partition("\n")[0]
                    continue
                if is_named:  # the user's choice needs no warning, and demotes no outer lowering
                    runner = attrs.evolve(runner, last_resort=False, warning=None)
                elif name in ranking.times:  # a measured time overrules the backend's guess
                    runner = attrs.evolve(runner, last_resort=False)
                uses_host = any(step.compiled.uses_host for step in steps)
                if runner.last_resort and not (candidate.is_last_resort or uses_host):
                    # A step's better runners refused when compiled, so try other candidates first.
                    demoted.append(attrs.evolve(candidate, estimate=runner))
                    continue
                if candidate.is_host_fallback and not self._candidates.is_sent_to_host(request):
                    cause = f"the {self.backend} backend cannot run {problem}"
                    warnings.warn(f"{cause}; it runs on the host", RuntimeWarning, stacklevel=2)
                choice = self._choice(request, ranking, name, steps, refused)
                return self._finished(request, runner, steps, choice)
        return self._why_not(request, pinned, refused, has_own)

    def _choice(
        self,
        request: Request,
        ranking: Ranking,
        name: str,
        steps: tuple[Plan, ...],
        refused: Mapping[str, str],
    ) -> Choice:
        return Choice(
            ranking.basis,
            pinned=request.algorithm is not None and not request.problem.is_empty,
            ruling=request.ruling,
            unmet=self._preferences.unmet(request, name, steps, refused),
            seconds=ranking.times.get(name),
            record=ranking.record,
            passed_over=functools.partial(self._reasons, request, name, refused, ranking.times),
            unused_records=self._source._for_planning(ranking.unused_records),
        )

    def _finished(
        self, request: Request, runner: Runner, steps: tuple[Plan, ...], choice: Choice
    ) -> Plan:
        if request.is_step:
            return self._assemble(request, runner, steps, choice)
        if self._wrap_launch and runner.launch:
            launch = self._wrap_launch(request.problem, runner.launch)
            runner = attrs.evolve(runner, launch=launch, packing=None)  # which would bypass it
        plan = self._assemble(request, runner, steps, choice)
        _warn_once(plan.compiled)
        self._preferences.warn_of_unmet_rules(plan)
        if log.isEnabledFor(logging.INFO):
            log.info("%s planned %s", self.backend, plan.explain())
        return plan

    def _prepared(self, candidate: Candidate, request: Request) -> tuple[Runner, tuple[Plan, ...]]:
        """Compiles a candidate, and gives it with its steps' plans; or raises UnsupportedError."""
        # Check the estimate first, so as not to compile half of a lowering that cannot finish.
        if isinstance(candidate.estimate, Refusal):
            raise UnsupportedError(candidate.estimate.reason)
        if (recipe := candidate.recipe) is None:
            runner = checked = candidate.runner.prepared()
            steps = runner.steps
        else:
            steps = tuple(self._plan(step) for step in candidate.steps)
            compiled = [step.compiled for step in steps]
            runner = attrs.evolve(
                with_steps(candidate.runner, compiled),
                launch=launch_steps(recipe.placed.steps, compiled, recipe.placed.nbytes),
                scratch_for=scratch_for_steps(compiled, recipe.placed.nbytes),
            )
            checked = attrs.evolve(runner, traits=())  # each step's were judged under its own rule
        if candidate.is_host_fallback:  # its own setting allows it, whatever the others say
            return runner, steps
        if refusal := self._candidates.refusal(checked, request):
            raise UnsupportedError(refusal.reason)
        return runner, steps

    def _for_timing(self, candidate: Candidate, request: Request) -> Plan:
        return self._assemble(request, *self._prepared(candidate, request), FOR_TIMING)

    def _assemble(
        self, request: Request, runner: Runner, steps: tuple[Plan, ...], choice: Choice
    ) -> Plan:
        problem, below = request.problem, tuple(step.compiled for step in steps)
        compiled = Compiled.of(problem, runner, below, self.backend, self.device)
        fast_path = shortcut(problem, runner, self.device, self.allocator)
        context = attrs.evolve(self._context, config=request.config)
        return Plan(compiled, choice, steps, fast_path, context)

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
        if pinned is None and not has_own and not self._candidates.is_sent_to_host(request):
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
