"""A listing that is ready to launch: its temporaries placed, and its steps planned."""

import concurrent.futures
import os
from collections.abc import Mapping, Sequence
from typing import Self

import attrs

from dnnbackend.ops.problem import Problem
from dnnbackend.planning.placement import place
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.planner import Planner
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.planning.steps import Step, launch_steps
from dnnbackend.programs.listing import Listing
from dnnbackend.runtime.dtypes import uint8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.runtime.tensor import Tensor

_Request = tuple[Problem, str | None, bool]  # with any pinned algorithm, and whether it was called


def _request(step: Step) -> _Request:
    return step.problem, step.algorithm, bool(step.replaces)


def plans_for(planner: Planner, steps: Sequence[Step], may_tune: bool = True) -> tuple[Plan, ...]:
    """Kernels compile side by side, unless that would disturb find mode's timings."""
    requests = list(dict.fromkeys(map(_request, steps)))

    def plan(request: _Request) -> Plan:
        problem, algorithm, was_called = request
        if was_called:
            return planner.plan(problem, algorithm)
        return planner.plan_as_step(problem, may_tune)

    modes = {planner.ruling(problem).config.algorithm_mode for problem, *_ in requests}
    if planner.device.is_host or "find" in modes or len(requests) < 2:
        plans = {request: plan(request) for request in requests}
    else:
        with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            plans = dict(zip(requests, pool.map(plan, requests), strict=True))
    return tuple(plans[_request(step)] for step in steps)


@attrs.frozen(eq=False)
class Routine:
    steps: tuple[Step, ...]
    plans: tuple[Plan, ...]
    scratch: TensorSpec  # for the temporaries, and then for the steps' own scratch
    launch: Launch  # its call has a tensor for each buffer but the temporaries

    @classmethod
    def of(cls, listing: Listing, planner: Planner, may_tune: bool = True) -> Self:
        sizes = {name: spec.nbytes for name, spec in listing.temporaries.items()}
        steps, temporary_bytes = place(listing.steps, sizes)
        plans = plans_for(planner, steps, may_tune)
        compiled = [
            plan.compiled.with_packing(step.packing, planner.device)
            if step.packing
            else plan.compiled
            for plan, step in zip(plans, steps, strict=True)
        ]
        own_scratch = (
            each.scratch_spec_for(step.values).nbytes
            for each, step in zip(compiled, steps, strict=True)
        )
        scratch = TensorSpec((temporary_bytes + max(own_scratch, default=0),), uint8)
        return cls(steps, plans, scratch, launch_steps(steps, compiled, temporary_bytes))

    def enqueue(self, tensors: Mapping[str, Tensor], scratch: Tensor, stream: Stream) -> None:
        self.launch(Call(**tensors, scratch=scratch, stream=stream))
