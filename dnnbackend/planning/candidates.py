"""What could run a problem: runners and lowerings, less what the settings forbid."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import attrs

from dnnbackend.config import Config, denying_pattern
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.problem import ALL_FEATURES, Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.planning.host_copies import host_copy_runners
from dnnbackend.planning.lowerings import lowerings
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
    is_step: bool = False
    short_of_memory: bool = False  # an allocation has just failed


class Candidate(NamedTuple):
    """A backend's runner, or a lowering. A lowering's runner knows only its own temporaries."""

    runner: Runner
    recipe: Recipe | None = None
    steps: tuple[Request, ...] = ()


def _unplanned(call: object) -> None:
    raise AssertionError("a lowering is launched through its plan")


def with_steps(lowering: Runner, steps: Iterable[Runner | Plan]) -> Runner:
    """A lowering with the needs and properties of its steps."""
    steps = list(steps)
    return attrs.evolve(
        lowering,
        scratch_bytes=lowering.scratch_bytes + max((s.scratch_bytes for s in steps), default=0),
        reserve_bytes=max((step.reserve_bytes for step in steps), default=0),
        deterministic=all(step.deterministic for step in steps),
        traits=[trait for step in steps for trait in step.traits],
    )


@attrs.frozen
class Candidates:
    backend: str
    hook: Callable[[Problem], Iterable[Runner]]
    device: Device
    config: Config

    def all(self, request: Request) -> Iterator[Candidate]:
        """In order of preference, and lazily: asking a vendor's library takes time."""
        problem, alignment = request.problem, self.device.alignment
        if problem.is_empty:
            zero_outputs(recipe := Recipe(problem, alignment))
            yield self._lowered("empty", recipe, request, 0, False)
            return
        last_resorts, has_own = [], False
        for runner in self._offered(problem):
            if not self.may_follow(problem, runner.name):
                continue
            if runner.last_resort:
                last_resorts.append(Candidate(runner))
            else:
                has_own = has_own or not self.objection(runner, request)
                yield Candidate(runner)
        if request.is_step and self.device.is_host:
            yield from map(Candidate, host_copy_runners(problem))
        tunes = request.tunes
        for name, recipe, next_stage in lowerings(
            problem, alignment, request.first_stage, request.algorithm
        ):
            # Tuning every restatement of a problem would multiply the time that find takes.
            restates = any(type(step.problem) is type(problem) for step in recipe.steps)
            yield self._lowered(
                name, recipe, request, next_stage, tunes and not (restates and has_own)
            )
            tunes = False
        yield from last_resorts

    def _offered(self, problem: Problem) -> Iterator[Runner]:
        with contextlib.suppress(UnsupportedError):  # a hook may say so instead of ending
            yield from self.hook(problem)

    def may_follow(self, problem: Problem, name: str) -> bool:
        """Only the runner that wrote a reserve can read it."""
        origin = problem.origin if isinstance(problem, RnnProblem) else None
        return origin in (None, (self.backend, name, problem.dtype))

    def _lowered(
        self, name: str, recipe: Recipe, request: Request, next_stage: int, tunes: bool
    ) -> Candidate:
        limit = request.scratch_limit
        steps = tuple(
            Request(
                step.problem,
                None if limit is None else limit - recipe.temporary_bytes,
                tunes=tunes,
                first_stage=next_stage if type(step.problem) is type(request.problem) else 0,
                is_step=True,
                short_of_memory=request.short_of_memory,
            )
            for step in recipe.steps
        )
        runner = Runner(
            name,
            _unplanned,
            scratch_bytes=recipe.temporary_bytes,
            handles=ALL_FEATURES,
            deterministic=True,
        )
        return Candidate(runner, recipe, steps)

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

    def estimate(self, candidate: Candidate, request: Request) -> Runner | str:
        """Its runner as far as is known without compiling, or why it cannot serve."""
        if reason := self.objection(candidate.runner, request):
            return reason
        firsts = []
        for step in candidate.steps:
            if (first := next(self.feasible(step), None)) is None:
                return f"nothing runs its step {step.problem}"
            firsts.append(first[1])
        return with_steps(candidate.runner, firsts) if firsts else candidate.runner

    def feasible(self, request: Request) -> Iterator[tuple[Candidate, Runner]]:
        """The candidates that may serve, each with its estimate."""
        for candidate in self.all(request):
            if isinstance(estimate := self.estimate(candidate, request), Runner):
                yield candidate, estimate
