"""What could run a problem: runners and lowerings, less what the settings forbid."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import attrs

from dnnbackend.config import Config, denying_pattern
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.planning.host_copies import host_copy_runners
from dnnbackend.planning.lowerings import INVERSES, lowerings
from dnnbackend.planning.lowerings.general import zero_outputs
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.recipe import Recipe
from dnnbackend.planning.runner import DEVIATIONS, Runner, Trait
from dnnbackend.runtime.device import Device


@attrs.frozen
class Request:
    problem: Problem
    scratch_limit: int | None
    algorithm: str | None = None
    tunes: bool = False  # time the candidates unless there is a stored result
    first_stage: int = 0  # of the lowerings
    excluded: frozenset[str] = frozenset()  # lowerings that would undo an outer one
    is_step: bool = False
    short_of_memory: bool = False  # an allocation has just failed


class Candidate(NamedTuple):
    """A backend's runner, or a lowering. A lowering's runner knows only its own temporaries."""

    runner: Runner
    estimate: Runner | str  # as far as is known without compiling, or why it cannot serve
    recipe: Recipe | None = None
    steps: tuple[Request, ...] = ()

    @property
    def is_last_resort(self) -> bool:
        return (self.estimate if isinstance(self.estimate, Runner) else self.runner).last_resort

    @property
    def is_refusal(self) -> bool:
        """Whether it only carries the reason that a hook gave for offering no more."""
        return self.recipe is None and self.runner.launch is _unplanned


def _unplanned(call: object) -> None:
    raise AssertionError("only a plan can be launched")


def with_steps(lowering: Runner, steps: Iterable[Runner | Plan]) -> Runner:
    """A lowering with the needs and properties of its steps."""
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
    backend: str
    hook: Callable[[Problem], Iterable[Runner]]
    device: Device
    config: Config

    def all(self, request: Request) -> Iterator[Candidate]:
        """In order of preference, and lazily: asking a vendor's library takes time."""
        problem = request.problem
        blank = partial(Recipe, problem, self.device.alignment, request.scratch_limit)
        if problem.is_empty:
            zero_outputs(recipe := blank())
            yield self._lowered("empty", recipe, request, 0, False)
            return
        last_resorts, has_own = [], False
        for candidate in self._offered(request):
            if candidate.is_last_resort:
                last_resorts.append(candidate)
            else:
                has_own = has_own or isinstance(candidate.estimate, Runner)
                yield candidate
        if request.is_step and self.device.is_host:
            yield from (self._own(runner, request) for runner in host_copy_runners(problem))
        tunes = request.tunes
        for name, recipe, next_stage in lowerings(
            blank, request.first_stage, request.algorithm, request.excluded
        ):
            # Tuning every restatement of a problem would multiply the time that find takes.
            same_family = any(type(step.problem) is type(problem) for step in recipe.steps)
            is_spare = has_own and (same_family or name in INVERSES)
            candidate = self._lowered(name, recipe, request, next_stage, tunes and not is_spare)
            tunes = False
            if candidate.is_last_resort:
                last_resorts.append(candidate)
            else:
                yield candidate
        yield from last_resorts

    def _offered(self, request: Request) -> Iterator[Candidate]:
        problem = request.problem
        try:
            for runner in self.hook(problem):
                if self.may_follow(problem, runner.name):
                    yield self._own(runner, request)
        except UnsupportedError as error:  # a hook may say why it ends
            yield Candidate(Runner(f"{problem.FAMILY}_runners", _unplanned), str(error))

    def _own(self, runner: Runner, request: Request) -> Candidate:
        return Candidate(runner, self.objection(runner, request) or runner)

    def may_follow(self, problem: Problem, name: str) -> bool:
        """Only the runner that wrote a reserve can read it."""
        origin = problem.origin if isinstance(problem, RnnProblem) else None
        return origin in (None, (self.backend, name, problem.dtype))

    def _lowered(
        self, name: str, recipe: Recipe, request: Request, next_stage: int, tunes: bool
    ) -> Candidate:
        limit, excluded = request.scratch_limit, request.excluded
        if name in INVERSES:
            excluded |= {INVERSES[name]}
        steps = tuple(
            Request(
                step.problem,
                None if limit is None else limit - recipe.temporary_bytes,
                tunes=tunes,
                first_stage=next_stage if type(step.problem) is type(request.problem) else 0,
                excluded=excluded,
                is_step=True,
                short_of_memory=request.short_of_memory,
            )
            for step in recipe.steps
        )
        runner = Runner(
            name,
            _unplanned,
            scratch_bytes=recipe.temporary_bytes,
            handles=request.problem.features,
            deterministic=True,
        )
        if reason := self.objection(runner, request):
            return Candidate(runner, reason, recipe, steps)
        firsts = []
        for step in dict.fromkeys(steps):
            if isinstance(first := self._first(step), str):
                return Candidate(runner, first, recipe, steps)
            firsts.append(first)
        return Candidate(runner, with_steps(runner, firsts), recipe, steps)

    def _first(self, step: Request) -> Runner | str:
        """The estimate of what would run a step, or why nothing would."""
        cause = ""
        for candidate in self.all(step):
            if isinstance(candidate.estimate, Runner):
                return candidate.estimate
            if candidate.is_refusal:
                cause = f": {candidate.estimate}"
        return f"nothing runs its step {step.problem}{cause}"

    def objection(self, runner: Runner, request: Request) -> str | None:
        config, traits, limit = self.config, frozenset(runner.traits), request.scratch_limit
        if missing := request.problem.features.difference(runner.handles):
            return f"does not handle {', '.join(sorted(missing))}"
        if pattern := denying_pattern(config, runner.name):
            return f"denied_algorithms has {pattern!r}"
        if config.deterministic and not runner.deterministic:
            return "is not deterministic"
        if Trait.TF32 in traits and not config.allow_tf32:
            return "uses TF32, and allow_tf32 is off"
        if (deviations := traits & DEVIATIONS) and not config.allow_deviations:
            return f"deviates ({', '.join(sorted(deviations))}), and allow_deviations is off"
        # Scratch that depends on launch values meets the configured limit at each launch.
        decided_later = runner.scratch_for and not request.short_of_memory
        if limit is not None and runner.scratch_bytes > limit and not decided_later:
            return f"needs {runner.scratch_bytes:,} bytes of scratch, over the limit of {limit:,}"
        return None

    def feasible(self, request: Request) -> Iterator[Candidate]:
        """The candidates that may serve."""
        return (each for each in self.all(request) if isinstance(each.estimate, Runner))
