"""Plans a job, launches it, and reports whatever happens as an `Outcome`."""

import functools
import time
from collections.abc import Callable
from typing import Any

import attrs

from dnnbackend.cli.measure.folding import Folding
from dnnbackend.cli.measure.memory import check_host_memory
from dnnbackend.cli.measure.operands import Operands
from dnnbackend.cli.measure.outcome import Measurement, Outcome, Status
from dnnbackend.cli.measure.verifying import Trial, WrongResultError
from dnnbackend.config.rules import first_match
from dnnbackend.conformance.case import Data, forward_of
from dnnbackend.driver import Controls, Job
from dnnbackend.errors import DnnError, UnsupportedError
from dnnbackend.ops.bias import BiasGradientProblem
from dnnbackend.ops.composite import CompositeProblem
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.reduce import ReduceOperation, ReduceProblem
from dnnbackend.planning.plan import Plan
from dnnbackend.support import DnnSupport

FAILURES = (DnnError, MemoryError)
_LONG_SUM = 4096  # terms


def failure(error: BaseException, algorithm: str | None = None) -> Measurement:
    if isinstance(error, MemoryError):
        return Measurement(Status.TOO_LARGE, str(error) or "out of memory", algorithm)
    status = Status.UNSUPPORTED if isinstance(error, UnsupportedError) else Status.ERROR
    return Measurement(status, str(error), algorithm)


def _reserve_maker(problem: Problem) -> Problem | None:
    """For an RNN's backward pass, the forward pass that must make its reserve. Otherwise None."""
    return forward_of(problem) if problem.op.reserve == "reads" else None


def planned(support: DnnSupport, problem: Problem, algorithm: str | None = None) -> Plan:
    if (forward := _reserve_maker(problem)) is not None:
        problem = problem.with_operands({}, origin=support.plan(forward).origin)
    if isinstance(problem, CompositeProblem | BiasGradientProblem):  # `conv -S` skips bias passes
        return support.plan(problem)
    if algorithm and algorithm.isdigit():  # a MIOpen solution id, the suffix of a runner's name
        names = (runner.name for runner in support.runners(problem))
        algorithm = next((name for name in names if name.endswith(f"_{algorithm}")), algorithm)
    return support.plan(problem, algorithm=algorithm)


def _has_long_sums(problem: Problem) -> bool:
    """Whether the error bound could hide a missing term, so that an exact check is needed too."""
    is_sum = isinstance(problem, ConvolutionProblem | BiasGradientProblem) or (
        isinstance(problem, ReduceProblem) and problem.operation == ReduceOperation.SUM
    )
    return is_sum and problem.flops > 2 * _LONG_SUM * problem.outputs[0].size


@attrs.frozen
class _Bench:
    support: DnnSupport
    controls: Controls
    operands: Operands
    trials: list[Trial]  # all are verified; timing uses the last one's data

    def _launcher(self, plan: Plan, trial: Trial) -> Callable[[], Any]:
        operands, values = self.operands, trial.case.fresh_values()
        operands.fill(trial)
        if (forward := _reserve_maker(plan.problem)) is not None:
            states = [self.support.device.empty(spec) for spec in forward.outputs[1:]]
            inputs = [operands[name] for name in forward.input_names]
            result = self.support.plan(forward)(*inputs, operands["y"], *states, **values)
            values = {"reserve": result.reserve}
        # Pass the scratch explicitly, so the plan cannot switch algorithm when memory is short.
        scratch = self.support.device.empty(plan.scratch_spec) if plan.scratch_bytes else None
        return functools.partial(plan, *operands.values(), scratch=scratch, **values)

    def _times(self, launch: Callable[[], Any]) -> dict[str, float | None]:
        controls, device = self.controls, self.support.device
        stream, launches = device.default_stream, range(controls.iterations)
        kernel = wall = None
        stream.synchronize()
        if controls.wall:
            began = time.perf_counter()
            for _ in launches:
                launch()
                stream.synchronize()
            wall = (time.perf_counter() - began) / len(launches)
        if controls.time and wall and device.is_host:  # host launches are synchronous
            kernel = wall
        elif controls.time:
            start = stream.record(timing=True)
            for _ in launches:
                launch()
            kernel = stream.record(timing=True).seconds_since(start) / len(launches)
        return {"kernel_seconds": kernel, "wall_seconds": wall}

    def measure(self, plan: Plan) -> Measurement:
        ran = Measurement(Status.UNVERIFIED, "", plan.algorithm, plan.scratch_bytes)
        ratios = []
        try:
            for trial in self.trials:
                launch = self._launcher(plan, trial)
                launch()  # this is also the warm-up
                if not self.controls.verify:
                    continue
                for name in trial.expected:
                    ratios.append(trial.check(name, self.operands[name].numpy(), plan.traits))
        except WrongResultError as error:
            return attrs.evolve(ran, status=Status.WRONG, detail=str(error))
        if ratios:
            ran = attrs.evolve(ran, status=Status.VERIFIED, error_ratio=max(ratios))
        times: dict[str, Any] = self._times(launch)
        return attrs.evolve(ran, **times)

    def others(self, chosen: Plan) -> tuple[Measurement, ...]:
        measured = []
        for runner in self.support.runners(chosen.problem):
            try:
                if runner.name != chosen.algorithm:
                    plan = self.support.plan(chosen.problem, algorithm=runner.name)
                    measured.append(self.measure(plan))
            except FAILURES as error:
                measured.append(failure(error, runner.name))
        return tuple(measured)


def measure(support: DnnSupport, job: Job, controls: Controls, explain: bool = False) -> Outcome:
    problem, folding = job.problem, Folding(job)
    is_checked_twice = controls.verify and _has_long_sums(problem)
    rules = frozenset([first_match(support.config.rules, problem, support.name)])
    try:
        check_host_memory(job, support.device, folding.small)
        with Operands(problem, support.device) as operands:
            plan = planned(support, problem, controls.algorithm)
            rules |= {each.choice.rule_number for each in plan.with_its_steps()}
            kinds = [Data.INTEGERS, Data.NORMAL] if is_checked_twice else [Data.NORMAL]
            bench = _Bench(support, controls, operands, [Trial(job, folding, k) for k in kinds])
            chosen = bench.measure(plan)
            if explain:
                return Outcome(chosen, bench.others(plan), plan.explain(), rules)
            return Outcome(chosen, rules=rules)
    except FAILURES as error:
        return Outcome(failure(error), rules=rules)
    finally:
        support.device.trim_pools()  # the next problem is unlikely to reuse these block sizes
