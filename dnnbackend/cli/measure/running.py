"""Plans a job, launches it, and reports whatever happens as an `Outcome`."""

import functools
import time
from collections.abc import Callable
from typing import Any

import attrs

from dnnbackend.cli.measure.folding import Folding
from dnnbackend.cli.measure.memory import check_room
from dnnbackend.cli.measure.operands import Operands
from dnnbackend.cli.measure.outcome import Measurement, Outcome, Status
from dnnbackend.cli.measure.verifying import Question, WrongResultError
from dnnbackend.conformance.case import Data, forward_of
from dnnbackend.driver import Controls, Job
from dnnbackend.errors import DnnError, UnsupportedError
from dnnbackend.ops.bias import BiasGradientProblem
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import RnnProblem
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
    """The training pass that an RNN's backward pass must follow, on the same backend."""
    return forward_of(problem) if isinstance(problem, RnnProblem) else None


def planned(support: DnnSupport, problem: Problem, algorithm: str | None = None) -> Plan:
    if (forward := _reserve_maker(problem)) is not None:
        problem = problem.with_operands({}, origin=support.plan(forward).origin)
    if not isinstance(problem, ConvolutionProblem):  # -S is not about the bias passes of `conv`
        return support.plan(problem)
    if algorithm and algorithm.isdigit():  # one of MIOpen's solution ids, which end our names
        names = (runner.name for runner in support.runners(problem))
        algorithm = next((name for name in names if name.endswith(f"_{algorithm}")), algorithm)
    return support.plan(problem, algorithm=algorithm)


def _has_long_sums(problem: Problem) -> bool:
    """Their bound could hide a missing term, so they are also checked on exact integers."""
    is_sum = isinstance(problem, ConvolutionProblem | BiasGradientProblem)
    return is_sum and problem.flops > 2 * _LONG_SUM * problem.outputs[0].size


@attrs.frozen
class _Bench:
    support: DnnSupport
    controls: Controls
    operands: Operands
    questions: list[Question]  # the last one's data are timed

    def _launcher(self, plan: Plan, question: Question) -> Callable[[], Any]:
        operands, values = self.operands, question.case.fresh_values()
        operands.fill(question)
        if (forward := _reserve_maker(plan.problem)) is not None:
            states = [self.support.device.empty(spec) for spec in forward.outputs[1:]]
            inputs = [operands[name] for name in forward.input_names]
            result = self.support.plan(forward)(*inputs, operands["y"], *states, **values)
            values = {"reserve": result.reserve}
        # With a buffer of our own, no leaner algorithm can stand in when memory is short.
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
        if controls.time and wall and device.is_host:  # there the two clocks are one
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
            for question in self.questions:
                launch = self._launcher(plan, question)
                launch()  # this is also the warm-up
                for name in question.expected if self.controls.verify else ():
                    ratios.append(question.check(name, self.operands[name].numpy(), plan.traits))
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
    try:
        check_room(job, support.device, folding.small)
        with Operands(problem, support.device) as operands:
            plan = planned(support, problem, controls.algorithm)
            kinds = [Data.INTEGERS] * is_checked_twice + [Data.NORMAL]
            bench = _Bench(support, controls, operands, [Question(job, folding, k) for k in kinds])
            chosen = bench.measure(plan)
            return (
                Outcome(chosen, bench.others(plan), plan.explain()) if explain else Outcome(chosen)
            )
    except FAILURES as error:
        return Outcome(failure(error))
    finally:
        support.device.trim_pools()  # the next problem's blocks have other sizes
