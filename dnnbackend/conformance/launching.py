"""Finds a plan for each of a backend's runners, and launches it between guard bytes."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from dnnbackend.conformance.case import Case, forward_of
from dnnbackend.conformance.fenced import Fenced
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.runner import Call
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.stream import Stream
from dnnbackend.support import DnnSupport


class Trial(NamedTuple):
    """A plan, with all that it is launched on."""

    plan: Plan
    arrays: Mapping[str, Array]
    values: Mapping[str, Any]


def plans(support: DnnSupport, problem: Problem) -> Iterator[Plan]:
    """A plan for each runner, except those that refuse when they are compiled."""
    names = [runner.name for runner in support.runners(problem)]
    if len(set(names)) < len(names):
        raise AssertionError(f"two runners have one name, so one cannot be reached: {names}")
    for name in names:
        try:
            yield support.plan(problem, algorithm=name)
        except UnsupportedError:
            continue


def trials(support: DnnSupport, case: Case, arrays: Mapping[str, Array]) -> Iterator[Trial]:
    problem, forward = case.problem, forward_of(case.problem)
    if not (problem.op.reserve == "reads" and forward):
        yield from (Trial(plan, arrays, case.fresh_values()) for plan in plans(support, problem))
        return
    # Run each of the backend's forward passes, and then every backward plan that reads its reserve.
    for first in {plan.origin: plan for plan in plans(support, forward)}.values():
        results, returned = run(support, Trial(first, arrays, case.fresh_values()))
        for plan in plans(support, problem.with_operands({}, origin=first.origin)):
            yield Trial(plan, {**arrays, "y": results["y"]}, {"reserve": returned.reserve})


def run(
    support: DnnSupport, trial: Trial, reuses: str | None = None
) -> tuple[dict[str, Array], Any]:
    """Launches on fenced operands and scratch. Gives what was written, and what was returned."""
    (plan, arrays, values), device = trial, support.device
    problem, stream = plan.problem, _side_stream(device)
    read, written = (
        (*problem.input_names, *problem.updated),
        (*problem.output_names, *problem.updated),
    )
    scratch = Fenced(device, plan.scratch_spec)
    operands = {
        name: Fenced(device, spec, arrays[name] if name in read else None, stream)
        for name, spec in problem.operands.items()
    }
    if reuses:
        operands[problem.output_names[0]] = operands[reuses]
    tensors = [each.tensor for each in operands.values()]
    reserve = None
    compiled = plan.compiled
    if compiled.reserve_bytes and problem.op.reserve == "writes":
        reserve = Fenced(device, TensorSpec([compiled.reserve_bytes], "uint8"))
        plan = _with_reserve(plan, reserve)
    returned = plan(*tensors, stream=stream, scratch=scratch.tensor, **values)
    results = {}
    for name in written:
        results[name], intact = operands[name].read()
        if not intact:
            raise AssertionError(f"memory around {name} was overwritten")
    for name in operands.keys() - {*written, reuses}:
        if not operands[name].is_unchanged():
            raise AssertionError(f"the input {name} was changed")
    needed = (
        compiled.scratch_for(problem.launch_values(values))
        if compiled.scratch_for
        else compiled.scratch_bytes
    )
    stream.synchronize()
    if not scratch.is_unchanged(but_for=needed):
        raise AssertionError(f"memory around the {needed} bytes of scratch was overwritten")
    if reserve and not reserve.read()[1]:
        raise AssertionError("memory around the reserve was overwritten")
    return results, returned


def _with_reserve(plan: Plan, reserve: Fenced) -> Plan:
    def launch(call: Call) -> None:
        if call.reserve is not None:
            reserve.tensor.memory.before_write(call.stream)
            call.reserve.memory = reserve.tensor
        plan.compiled.launch(call)

    fenced = copy.copy(plan)
    fenced.compiled = attrs.evolve(plan.compiled, launch=launch)
    return fenced


@functools.cache
def _side_stream(device: Device) -> Stream:
    """A stream other than the default, to catch a launch that ignores `call.stream`."""
    return device.create_stream()
