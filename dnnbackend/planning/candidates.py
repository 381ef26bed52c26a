"""Lists what could run a problem: the backend's runners and the lowerings, with any rejections."""

import functools
import itertools
from collections.abc import Iterable, Iterator

import attrs

from dnnbackend.arguments import abridged, suggest
from dnnbackend.config import Config, denying_pattern
from dnnbackend.errors import InvalidArgumentError, UnsupportedError
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.compiled import HOST_FALLBACK, Compiled
from dnnbackend.planning.host_fallback import fallback_runner
from dnnbackend.planning.lowerings import EMPTY, lowering_names, lowerings_for
from dnnbackend.planning.lowerings.host_copies import host_copy_runners
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.rulings import Ruling, Rulings, lower_limit
from dnnbackend.planning.runner import DEVIATIONS, Runner, Trait
from dnnbackend.planning.source import Source


@attrs.frozen
class Request:
    """A problem, and the terms on which to plan it."""

    problem: Problem
    ruling: Ruling
    scratch_limit: int | None
    algorithm: str | None = None
    tunes: bool = False  # time the candidates unless there is a stored result
    first_stage: int = 0  # of the lowerings
    excluded: frozenset[str] = frozenset()  # lowerings that would undo an outer one
    is_step: bool = False
    may_use_host: bool = False
    short_of_memory: bool = False  # an allocation has just failed

    @property
    def config(self) -> Config:
        return self.ruling.config


@attrs.frozen
class Refusal:
    """Why a candidate cannot serve, or why a request has no plan."""

    reason: str


@attrs.frozen(eq=False)
class Candidate:
    """A backend's runner, a lowering, or the host fallback. Nothing is compiled yet.

    A lowering's `runner` counts only its own temporaries. `estimate` adds its steps' needs.
    """

    runner: Runner
    estimate: Runner | Refusal
    recipe: Recipe | None = None
    steps: tuple[Request, ...] = ()
    is_host_fallback: bool = False

    @property
    def is_feasible(self) -> bool:
        return isinstance(self.estimate, Runner)

    @property
    def is_last_resort(self) -> bool:
        return (self.estimate if isinstance(self.estimate, Runner) else self.runner).last_resort

    @property
    def hooks_refusal(self) -> Refusal | None:
        """Set if this is no algorithm, but the reason that a hook gave for offering no more."""
        is_placeholder = self.recipe is None and self.runner.launch is _unplanned
        return self.estimate if is_placeholder and isinstance(self.estimate, Refusal) else None


def _unplanned(call: object) -> None:
    raise AssertionError("only a plan can be launched")


def _on_host(runner: Runner) -> Candidate:
    return Candidate(runner, runner, is_host_fallback=True)


def place_of(lowering: str) -> Runner:
    """For a hook to yield, where the lowering of this name should rank among its runners.

    A subclass of the reference needs it to put a lowering before the runners that it inherits.

    Raises:
        InvalidArgumentError: No lowering has that name.
    """
    if lowering not in (names := lowering_names()):
        hint = suggest(lowering, names)
        raise InvalidArgumentError(f"no lowering is named {abridged(lowering)}; {hint}")
    return Runner(lowering, _lowered_instead)


def _lowered_instead(call: object) -> None:
    raise AssertionError("a lowering takes this runner's place")


def with_steps(lowering: Runner, steps: Iterable[Runner | Compiled]) -> Runner:
    """A lowering's runner, with the needs and properties of its steps."""
    steps = list(steps)
    return attrs.evolve(
        lowering,
        scratch_bytes=lowering.scratch_bytes + max((s.scratch_bytes for s in steps), default=0),
        reserve_bytes=max((step.reserve_bytes for step in steps), default=0),
        deterministic=all(step.deterministic for step in steps),
        traits=[trait for step in steps for trait in step.traits],
        last_resort=any(step.last_resort for step in steps),  # it is as slow as its slowest step
        warning=next((step.warning for step in steps if step.warning), None),
    )


@attrs.frozen
class Candidates:
    source: Source
    rulings: Rulings

    def ruled(self, request: Request) -> Request:
        """The request under its problem's rule. It comes with the terms of any outer lowering."""
        ruling = self.rulings.of(request.problem, request.ruling)
        if ruling is request.ruling:
            return request
        limit, tunes, config = request.scratch_limit, request.tunes, ruling.config
        if "scratch_limit" in ruling.rule:
            has_budget = request.is_step or request.short_of_memory
            limit = lower_limit(limit if has_budget else None, config.scratch_limit)
        if config.algorithm_mode != request.config.algorithm_mode:
            tunes = config.algorithm_mode == "find" and not request.short_of_memory
        return attrs.evolve(request, ruling=ruling, scratch_limit=limit, tunes=tunes)

    def all(self, request: Request) -> Iterator[Candidate]:
        """Those that may serve, best first. It is lazy, since asking a vendor's library is slow."""
        problem = request.problem
        if problem.is_empty:
            EMPTY.build(problem, recipe := self._blank(request))
            yield self._lowered(EMPTY, recipe, request, 0, tunes=False)
            return
        if self.is_sent_to_host(request):
            plan = functools.partial(self.source._rules_hosts.plan, ruling=request.ruling)
            yield _on_host(fallback_runner(problem, plan, has_step=True))
            return
        last_resorts, has_own, placed = [], False, set()
        for candidate in self._offered(request):
            if candidate.recipe:
                placed.add(candidate.runner.name)
            if candidate.is_last_resort:
                last_resorts.append(candidate)
            else:
                has_own = has_own or candidate.is_feasible
                yield candidate
        if request.is_step and self.source.device.is_host:
            yield from (self._own(runner, request) for runner in host_copy_runners(problem))
        may_tune = request.tunes
        remaining = attrs.evolve(request, excluded=request.excluded | placed) if placed else request
        for lowering, recipe, next_stage in self._recipes(remaining):
            # To bound the time that find takes, tune the steps of the first lowering only, and
            # not even those if it just converts a problem that has a native runner.
            same_class = any(type(step.problem) is type(problem) for step in recipe.steps)
            only_converts = same_class or bool(lowering.excludes)
            tunes, may_tune = may_tune and not (has_own and only_converts), False
            candidate = self._lowered(lowering, recipe, request, next_stage, tunes=tunes)
            if candidate.is_last_resort:
                last_resorts.append(candidate)
            else:
                yield candidate
        yield from last_resorts

    def feasible(self, request: Request) -> Iterator[Candidate]:
        return (each for each in self.all(request) if each.is_feasible)

    def names(self, request: Request) -> Iterator[str]:
        return (each.runner.name for each in self.feasible(request))

    def has_own(self, request: Request) -> bool:
        return any(each.is_feasible for each in self._offered(request))

    def is_sent_to_host(self, request: Request) -> bool:
        """Whether a rule sends it there. A backward pass runs wherever its reserve was written."""
        problem, ruling, hosts = request.problem, request.ruling, self.source._rules_hosts
        if problem.required_origin:
            return bool(hosts.names) and self._can_read_reserve(problem, HOST_FALLBACK)
        if not ruling.run_on or request.algorithm not in (None, HOST_FALLBACK):
            return False
        # Some steps, such as a GPU's epilogue, exist only for backends that offer them.
        return not request.is_step or hosts.can_run(problem, ruling)

    def splits(self, request: Request, may_use_host: bool = False) -> Iterator[Candidate]:
        """The feasible lowerings that only run a fusion's parts separately."""
        for lowering, recipe, next_stage in self._recipes(request, only_splits=True):
            split = self._lowered(
                lowering,
                recipe,
                request,
                next_stage,
                tunes=request.tunes,
                may_use_host=may_use_host,
            )
            if split.is_feasible:
                yield split

    def using_host(self, request: Request) -> Iterator[Candidate]:
        """For when nothing in `all` can serve: part of a fusion on the host, and then all of it."""
        problem = request.problem
        if not request.may_use_host or self.is_sent_to_host(request):
            return
        for split in self.splits(request, may_use_host=True):
            if any(next(self.feasible(step), None) for step in split.steps):
                yield split
        if self._can_read_reserve(problem, HOST_FALLBACK):
            yield _on_host(fallback_runner(problem, self.source.plan_on_host))

    def refusal(self, runner: Runner, request: Request) -> Refusal | None:
        """Why the problem's features or the settings rule out this runner, if they do."""
        config, traits, limit = request.config, frozenset(runner.traits), request.scratch_limit
        if missing := request.problem.features.difference(runner.handles):
            return Refusal(f"does not handle {', '.join(sorted(missing))}")
        if pattern := denying_pattern(config, runner.name):
            return Refusal(f"denied_algorithms has {pattern!r}")
        if config.deterministic and not runner.deterministic:
            return Refusal("is not deterministic")
        if Trait.TF32 in traits and not config.allow_tf32:
            return Refusal("uses TF32, and allow_tf32 is off")
        if (deviations := traits & DEVIATIONS) and not config.allow_deviations:
            listed = ", ".join(sorted(deviations))
            return Refusal(f"deviates ({listed}), and allow_deviations is off")
        # Scratch that depends on launch values is checked against the limit at each launch.
        checked_later = runner.scratch_for and not request.short_of_memory
        if limit is not None and runner.scratch_bytes > limit and not checked_later:
            needed = runner.scratch_bytes
            return Refusal(f"needs {needed:,} bytes of scratch, over the limit of {limit:,}")
        return None

    # The backend's runners

    def _offered(self, request: Request) -> Iterator[Candidate]:
        problem = request.problem
        try:
            for runner in self.source._with_rule_settings(request.config).offered_runners(problem):
                if runner.launch is _lowered_instead:
                    yield from self._placed(runner.name, request)
                elif self._can_read_reserve(problem, runner.name):
                    yield self._own(runner, request)
        except UnsupportedError as error:  # a hook may say why it offers no more
            yield Candidate(Runner(f"{problem.FAMILY}_runners", _unplanned), Refusal(str(error)))

    def _own(self, runner: Runner, request: Request) -> Candidate:
        return Candidate(runner, self.refusal(runner, request) or runner)

    def _can_read_reserve(self, problem: Problem, name: str) -> bool:
        """Only the runner that wrote a reserve can read it."""
        return problem.required_origin in (None, (self.source.name, name, problem.dtype))

    # Lowerings

    def _blank(self, request: Request) -> Recipe:
        def offers(problem: Problem) -> bool:
            return self.has_own(self.ruled(Request(problem, request.ruling, None, is_step=True)))

        return Recipe(request.problem, self.source.device.alignment, request.scratch_limit, offers)

    def _placed(self, name: str, request: Request) -> Iterator[Candidate]:
        """The lowering that a hook has ranked by `place_of`, if it applies."""
        if request.algorithm in (None, name):
            for lowering, recipe, stage in self._recipes(attrs.evolve(request, algorithm=name)):
                yield self._lowered(lowering, recipe, request, stage, tunes=request.tunes)

    def _recipes(
        self, request: Request, only_splits: bool = False
    ) -> Iterator[tuple[Lowering, Recipe, int]]:
        """Each lowering that applies, its recipe, and the first stage for its own steps."""
        problem = request.problem
        for lowering, next_stage in lowerings_for(problem, request.first_stage):
            if request.algorithm not in (None, lowering.name) or lowering.name in request.excluded:
                continue
            if only_splits and not lowering.splits:
                continue
            recipe = self._blank(request)
            # One that does not handle the problem is listed, unbuilt, to be refused for that.
            is_handled = problem.features <= _handled(lowering, problem)
            if not is_handled or lowering.build(problem, recipe):
                yield lowering, recipe, next_stage

    def _lowered(
        self,
        lowering: Lowering,
        recipe: Recipe,
        request: Request,
        next_stage: int,
        *,
        tunes: bool,
        may_use_host: bool = False,
    ) -> Candidate:
        problem, limit = request.problem, request.scratch_limit
        inherited = (
            Request(
                step.problem,
                request.ruling,
                None if limit is None else limit - recipe.placed.nbytes,
                tunes=tunes,
                first_stage=next_stage if type(step.problem) is type(problem) else 0,
                excluded=request.excluded.union(lowering.excludes),
                is_step=True,
                may_use_host=may_use_host,
                short_of_memory=request.short_of_memory,
            )
            for step in recipe.steps
        )
        steps = tuple(map(self.ruled, inherited))
        runner = Runner(
            lowering.name,
            _unplanned,
            scratch_bytes=recipe.placed.nbytes,
            handles=_handled(lowering, problem),
            deterministic=True,
        )
        if refusal := self.refusal(runner, request):
            return Candidate(runner, refusal, recipe, steps)
        estimates = []
        for step in dict.fromkeys(steps):
            if isinstance(estimate := self._best_estimate(step), Refusal):
                return Candidate(runner, estimate, recipe, steps)
            estimates.append(estimate)
        return Candidate(runner, with_steps(runner, estimates), recipe, steps)

    def _best_estimate(self, step: Request) -> Runner | Refusal:
        """What would run a step, or why nothing would."""
        cause = ""
        for candidate in itertools.chain(self.all(step), self.using_host(step)):
            if isinstance(candidate.estimate, Runner):
                return candidate.estimate
            if refusal := candidate.hooks_refusal:
                cause = f": {refusal.reason}"
        return Refusal(f"nothing runs its step {step.problem}{cause}")


def _handled(lowering: Lowering, problem: Problem) -> frozenset[str]:
    return problem.features if lowering.handles is None else frozenset(lowering.handles)
