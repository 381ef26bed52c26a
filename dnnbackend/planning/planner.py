"""Chooses among a backend's runners and the lowerings, and remembers the choice."""

import fnmatch
import functools
import logging
from collections.abc import Callable, Iterable, Iterator

import attrs

from dnnbackend.arguments import as_instance, suggest
from dnnbackend.config import Config
from dnnbackend.errors import InvalidArgumentError, LibraryError, UnsupportedError
from dnnbackend.ops.problem import ALL_FEATURES, Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.planning.host_copies import host_copy_runners
from dnnbackend.planning.lowerings import lowerings
from dnnbackend.planning.lowerings.general import zero_outputs
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.recipe import Recipe
from dnnbackend.planning.runner import DEVIATIONS, Runner, Trait
from dnnbackend.runtime.allocator import Allocator
from dnnbackend.runtime.device import Device

PLAN_CACHE_ENTRIES = 1024

log = logging.getLogger("dnnbackend")


@attrs.frozen
class _Request:
    problem: Problem
    scratch_limit: int | None
    algorithm: str | None = None
    first_stage: int = 0
    is_step: bool = False


class Planner:
    def __init__(
        self,
        backend: str,
        hook: Callable[[Problem], Iterable[Runner]],
        device: Device,
        config: Config,
        allocator: Allocator,
    ) -> None:
        self.backend = backend
        self.device = device
        self.config = config
        self.allocator = allocator
        self._hook = hook
        self._cached = functools.lru_cache(PLAN_CACHE_ENTRIES)(device.bound(self._choose))

    def plan(
        self, problem: Problem, algorithm: str | None = None, scratch_limit: int | None = None
    ) -> Plan:
        if algorithm is not None:
            as_instance("algorithm", algorithm, str)
        limit = self.config.scratch_limit if scratch_limit is None else scratch_limit
        return self._plan(_Request(problem, limit, algorithm))

    def runners(self, problem: Problem) -> list[Runner]:
        """The choices in order of preference. Nothing is compiled, so one may yet refuse."""
        request = _Request(problem, self.config.scratch_limit)
        return self.device.bound(lambda: list(self._feasible(request)))()

    def clear(self) -> None:
        self._cached.cache_clear()

    def _plan(self, request: _Request) -> Plan:
        try:
            outcome = self._cached(request)
        except LibraryError as error:
            error.problem = error.problem or request.problem
            raise
        if isinstance(outcome, str):
            raise UnsupportedError(outcome)
        return outcome

    def _choose(self, request: _Request) -> Plan | str:
        """The plan, or why there is none: a refusal is worth remembering too."""
        problem = request.problem
        pinned = None if problem.is_empty else request.algorithm
        passed_over: dict[str, str] = {}
        others = []
        for runner, _ in self._candidates(request):
            if pinned not in (None, runner.name):
                others.append(runner.name)
                continue
            try:
                self._check(runner, request)
                self._check(runner := runner.prepared(), request)
            except UnsupportedError as error:
                passed_over[runner.name] = str(error).partition("\n")[0]
                continue
            plan = Plan(self, problem, runner, passed_over, pinned is not None)
            if not request.is_step and log.isEnabledFor(logging.INFO):
                log.info("%s planned %s", self.backend, plan.explain())
            return plan
        if pinned is not None and not passed_over and others:
            raise InvalidArgumentError(
                f"algorithm {pinned!r} is not offered for {problem}; {suggest(pinned, others)}"
            )
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in passed_over.items())
        return f"the {self.backend} backend cannot run {problem}{reasons}"

    def _check(self, runner: Runner, request: _Request) -> None:
        if reason := self._objection(runner, request):
            raise UnsupportedError(reason)

    def _objection(self, runner: Runner, request: _Request) -> str | None:
        config, traits = self.config, frozenset(runner.traits)
        if missing := request.problem.features.difference(runner.handles):
            return f"does not handle {', '.join(sorted(missing))}"
        for pattern in config.denied_algorithms:
            if fnmatch.fnmatchcase(runner.name.lower(), pattern.lower()):
                return f"denied_algorithms has {pattern!r}"
        if config.deterministic and not runner.deterministic:
            return "is not deterministic"
        if Trait.TF32 in traits and not config.allow_tf32:
            return "uses TF32, and allow_tf32 is off"
        if (deviations := traits & DEVIATIONS) and not config.allow_deviations:
            return f"deviates ({', '.join(sorted(deviations))}), and allow_deviations is off"
        if request.scratch_limit is not None and runner.scratch_bytes > request.scratch_limit:
            return (
                f"needs {runner.scratch_bytes:,} bytes of scratch, over {request.scratch_limit:,}"
            )
        return None

    def _candidates(self, request: _Request) -> Iterator[tuple[Runner, list[_Request]]]:
        """The backend's runners and then the lowerings, each with the requests of its steps."""
        problem, alignment = request.problem, self.device.alignment
        if problem.is_empty:
            zero_outputs(recipe := Recipe(problem, alignment))
            yield self._lowered("empty", recipe, request, 0)
            return
        last_resorts = []
        origin = problem.origin if isinstance(problem, RnnProblem) else None
        for runner in self._hook(problem):
            if origin not in (None, (self.backend, runner.name, problem.dtype)):
                continue  # only the runner that wrote a reserve can read it
            if runner.last_resort:
                last_resorts.append(runner)
            else:
                yield runner, []
        if request.is_step and self.device.is_host:
            yield from ((runner, []) for runner in host_copy_runners(problem))
        for name, recipe, next_stage in lowerings(problem, alignment, request.first_stage):
            yield self._lowered(name, recipe, request, next_stage)
        yield from ((runner, []) for runner in last_resorts)

    def _lowered(
        self, name: str, recipe: Recipe, request: _Request, next_stage: int
    ) -> tuple[Runner, list[_Request]]:
        limit = request.scratch_limit
        steps = [
            _Request(
                step.problem,
                None if limit is None else limit - recipe.temporary_bytes,
                first_stage=next_stage if type(step.problem) is type(request.problem) else 0,
                is_step=True,
            )
            for step in recipe.steps
        ]

        def prepare() -> Runner:
            # Looking first spares compiling the early steps of a lowering that cannot finish.
            for step in steps:
                if next(self._feasible(step), None) is None:
                    raise UnsupportedError(f"nothing runs its step {step.problem}")
            plans = tuple(self._plan(step) for step in steps)
            return attrs.evolve(
                _summed(runner, plans),
                launch=recipe.launch(plans),
                prepare=None,
                steps=plans,
                scratch_for=recipe.scratch_for(plans),
            )

        runner = Runner(
            name,
            prepare=prepare,
            scratch_bytes=recipe.temporary_bytes,
            handles=ALL_FEATURES,
            deterministic=True,
        )
        return runner, steps

    def _feasible(self, request: _Request) -> Iterator[Runner]:
        """The candidates that meet the settings, and whose steps all have such a candidate."""
        for runner, steps in self._candidates(request):
            if self._objection(runner, request):
                continue
            firsts = []
            for step in steps:
                if (first := next(self._feasible(step), None)) is None:
                    break
                firsts.append(first)
            else:
                yield _summed(runner, firsts) if steps else runner


def _summed(lowering: Runner, steps: Iterable[Runner | Plan]) -> Runner:
    """A lowering with the needs and properties of its steps."""
    steps = list(steps)
    return attrs.evolve(
        lowering,
        scratch_bytes=lowering.scratch_bytes + max((s.scratch_bytes for s in steps), default=0),
        reserve_bytes=max((step.reserve_bytes for step in steps), default=0),
        deterministic=all(step.deterministic for step in steps),
        traits=[trait for step in steps for trait in step.traits],
    )
