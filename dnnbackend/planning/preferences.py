"""Puts what a call or a rule asks for before the usual choice, and says when it cannot be had."""

import itertools
import warnings
from collections.abc import Iterator, Mapping

import attrs

from dnnbackend.arguments import suggest
from dnnbackend.config.rules import matches_any
from dnnbackend.planning.candidates import Candidates, Request
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.tuner import Ranking, Tuner


def _with_unmet_rules(plan: Plan, outer_rules: frozenset[int] = frozenset()) -> Iterator[Plan]:
    """A rule that matches a lowering and its step too is judged once, for the lowering."""
    number = plan.choice.rule_number
    if plan.choice.unmet and number not in outer_rules:
        yield plan
    for step in plan.steps:
        yield from _with_unmet_rules(step, outer_rules | {number})


class Preferences:
    def __init__(self, candidates: Candidates, tuner: Tuner) -> None:
        self._candidates, self._tuner = candidates, tuner
        self._rules_warned_of: set[int] = set()

    def rankings(self, request: Request, pinned: str | None) -> Iterator[tuple[Ranking, bool]]:
        """The rankings to try in turn, and for each whether the user named its candidates."""
        candidates, ruling = self._candidates, request.ruling
        if pinned:
            yield Ranking(candidates.all(request), "pinned"), True
            yield Ranking(candidates.using_host(request), "pinned"), True
            return
        if candidates.is_sent_to_host(request) and not request.problem.is_empty:
            basis = f"rule {ruling.number} sends it to {ruling.run_on}"
            if not ruling.run_on:
                basis = "its forward pass ran there"
            yield Ranking(candidates.all(request), basis), True
            return
        for pattern in ruling.algorithms:
            yield self._preferred(request, pattern), True
        yield self._tuner.rank(request), False
        yield Ranking(candidates.using_host(request), "nothing on the device runs it"), False

    def _preferred(self, request: Request, pattern: str) -> Ranking:
        """The candidates that match a rule's pattern. Times decide only if there are several."""
        basis, offered = f"rule {request.ruling.number} prefers it", self._candidates.all(request)
        matching = [each for each in offered if matches_any(each.runner.name, [pattern])]
        feasible = [each.runner.name for each in matching if each.is_feasible]
        if len(feasible) > 1:
            ranking = self._tuner.rank(request)
            ranked = (
                each for each in ranking.candidates if matches_any(each.runner.name, [pattern])
            )
            basis = f"of those that rule {request.ruling.number} prefers, {ranking.basis}"
            return ranking._replace(candidates=ranked, basis=basis)
        if feasible:  # list it again as if pinned, so that find mode tunes a lowering's steps
            offered = self._candidates.all(attrs.evolve(request, algorithm=feasible[0]))
            matching = [each for each in offered if each.runner.name == feasible[0]]
            return Ranking(matching, basis)
        # A fusion lacks its parts' algorithms, so take it apart if the rule matches such a part.
        splits = (
            split
            for split in self._candidates.splits(request)
            for step in split.steps
            if step.ruling.number == request.ruling.number
            and any(matches_any(name, [pattern]) for name in self._candidates.names(step))
        )
        return Ranking(
            [*matching, *itertools.islice(splits, 1)],
            f"rule {request.ruling.number} prefers an algorithm of its step",
        )

    def unmet(
        self, request: Request, chosen: str, steps: tuple[Plan, ...], refused: Mapping[str, str]
    ) -> str | None:
        """Why this algorithm, with these steps, is not what the rule asks for, if it is not."""
        ruling = request.ruling
        if request.algorithm or request.problem.is_empty or request.short_of_memory:
            return None
        if ruling.run_on and not self._candidates.is_sent_to_host(request):
            if request.problem.required_origin:
                return "it must run where its forward pass did"
            return f"{ruling.run_on} cannot run this step"
        below = (each.algorithm for step in steps for each in step.with_its_steps())
        if not ruling.algorithms or ruling.prefers(chosen) or any(map(ruling.prefers, below)):
            return None
        for name in filter(ruling.prefers, refused):
            return f"{name} is ruled out: {refused[name]}"
        if ruling.run_on:
            return f"{ruling.run_on} offers no such algorithm"
        hint = suggest(ruling.algorithms[0], self._candidates.names(request))
        return f"no such algorithm is on offer; {hint}"

    def warn_of_unmet_rules(self, plan: Plan) -> None:
        """Once for each rule."""
        for each in _with_unmet_rules(plan):
            ruling, unmet = each.choice.ruling, each.choice.unmet
            if ruling and ruling.number not in self._rules_warned_of:
                self._rules_warned_of.add(ruling.number)
                rule = f"rule {ruling.number} ({ruling.rule})"
                message = f"{rule} is not met, and the usual choice runs: {unmet}"
                warnings.warn(f"{message} (first for {each.problem})", RuntimeWarning, stacklevel=2)
