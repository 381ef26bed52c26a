"""What the passes may ask about the backend that a program is for."""

import contextlib
import functools
from collections.abc import Sequence

from dnnbackend.errors import OutOfMemoryError, UnsupportedError
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.planner import Planner
from dnnbackend.planning.steps import Step
from dnnbackend.programs.listing import has_reserve

LAUNCH_BYTES = 2 << 20  # what a GPU copies in the time of a small launch


class Target:
    """It compiles nothing, except to time a fusion or a merger in find mode."""

    def __init__(self, planner: Planner, is_frozen: bool, may_tune: bool = True) -> None:
        self.planner = planner
        self.is_frozen = is_frozen  # or else what is derived from constants costs time in each call
        self.forecast = functools.cache(planner.forecast)
        self._may_tune = may_tune
        self._times: dict[Problem, float] = {}

    def can_run(self, *steps: Step) -> bool:
        """Whether the device can, perhaps through lowerings."""
        return all(self.forecast(step.problem) for step in steps)

    def is_direct(self, step: Step) -> bool:
        """Whether the first choice for it is one launch, and is no last resort."""
        forecast = self.forecast(step.problem)
        return forecast is not None and len(forecast.launches) == 1 and not forecast.is_last_resort

    def may_replace(self, new: Step, *old: Step) -> bool:
        """Whether `new` runs, and would still get what the caller or a rule asks for the old."""
        rules = {self.planner.ruling(step.problem).number for step in old} - {0}
        return (
            not any(step.algorithm or has_reserve(step) for step in old)
            and rules <= {self.planner.ruling(new.problem).number}
            and self.can_run(new)
            and (not rules or self._is_preferred(new) or not any(map(self._is_preferred, old)))
        )

    def _is_preferred(self, step: Step) -> bool:
        forecast = self.forecast(step.problem)
        return forecast is not None and forecast.is_preferred

    def is_no_slower(self, new: Step, old: Step) -> bool:
        """Whether the same step on other views takes no more launches, and no last resort."""
        before, after = self.forecast(old.problem), self.forecast(new.problem)
        return (
            before is not None
            and after is not None
            and len(after.launches) <= len(before.launches)
            and after.is_last_resort <= before.is_last_resort
            and self.may_replace(new, old)
        )

    def keeps_fusion(self, fused: Step, parts: Sequence[Step]) -> bool:
        """Whether to run one step in place of several. The backend must have a runner for it."""
        if not self.may_replace(fused, *parts):
            return False
        is_direct = self.is_direct(fused)
        if not (is_direct or self.planner.has_own_runner(fused.problem)):
            return False
        # Where the runner ranks below the separate parts, a GPU has better fusions left for those.
        return self._is_faster(fused, parts, by_ranking=is_direct or self.planner.device.is_host)

    def keeps_merger(self, merged: Step, parts: Sequence[Step]) -> bool:
        """Whether to run one larger step in place of several of its kind, even by a lowering."""
        is_no_slower = any(self.is_no_slower(merged, part) for part in parts)
        return (
            is_no_slower
            and self.may_replace(merged, *parts)
            and self._is_faster(merged, parts, by_ranking=True)
        )

    def _is_faster(self, new: Step, old: Sequence[Step], by_ranking: bool) -> bool:
        config = self.planner.ruling(new.problem).config
        # Not all of these times are stored, so another run might fuse, and so round, differently.
        if self._may_tune and config.algorithm_mode == "find" and not config.deterministic:
            with contextlib.suppress(OutOfMemoryError, UnsupportedError):
                return self._seconds(new) <= sum(map(self._seconds, old))
        return by_ranking

    def _seconds(self, step: Step) -> float:
        if (problem := step.problem) not in self._times:
            plan = self.planner.plan(problem)
            self._times[problem] = plan.choice.seconds or plan.profile().time
        return self._times[problem]
