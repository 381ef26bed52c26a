"""Checks a backend's gradient against its own forward pass. See `Adjoint`."""

from collections.abc import Mapping
from typing import cast

import numpy

from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.registry import Adjoint, checks_for
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import Array, float64


def forward_case(case: Case, arrays: Mapping[str, Array]) -> tuple[Case, dict[str, Array]] | None:
    """The forward pass to compare with, and its inputs."""
    problem, adjoint = case.problem, checks_for(case.problem.op.name).adjoint
    if adjoint is None or problem.updated or problem.is_empty or case.data == Data.NON_FINITE:
        return None
    forward = adjoint.forward(problem)
    zeros = {name: forward.operands[name] for name in adjoint.zeroed}
    arrays = {**arrays, **{name: numpy.zeros(s.shape, s.dtype) for name, s in zeros.items()}}
    stated = Case(forward, data=case.data, seed=case.seed + 1)
    return stated, {name: arrays.get(name, drawn) for name, drawn in stated.arrays().items()}


def mismatch(
    problem: Problem,
    backward: tuple[Mapping[str, Array], Mapping[str, Array]],
    forward: tuple[Mapping[str, Array], Mapping[str, Array]],
) -> str | None:
    """Says how the identity fails, if it does. Each pass is its operands, and its bounds."""
    adjoint = cast(Adjoint, checks_for(problem.op.name).adjoint)
    gradient, operand = adjoint.gradient, adjoint.operand
    dy, v = backward[0]["dy"].astype(float64), forward[0][operand].astype(float64)
    with numpy.errstate(all="ignore"):
        terms = forward[0]["y"].astype(float64) * dy, v * backward[0][gradient].astype(float64)
        slack = (abs(dy) * forward[1]["y"]).sum() + (abs(v) * backward[1][gradient]).sum()
        slack += sum(2**-45 * abs(each).sum() for each in terms)  # this check's own rounding
        left, right = (each.sum() for each in terms)
    if abs(left - right) > slack:
        return f"<y, dy> is {left}, but <{operand}, {gradient}> is {right}, not within {slack:.3g}"
    return None
