"""Holds a backend's gradient to its own forward pass: `<forward(v), dy> = <v, gradient>`."""

from collections.abc import Mapping

import attrs
import numpy

from dnnbackend.conformance.case import Case
from dnnbackend.ops.composite import bias_add
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import Array, float64

# For each backward pass that is linear: its result, and the forward's operand that it belongs to.
_LINEAR = {
    "convolve_backward_data": ("dx", "x"),
    "convolve_backward_filter": ("dw", "w"),
    "convolve_backward_bias": ("db", "bias"),
    "pool_backward": ("dx", "x"),
}


def forward_case(case: Case, arrays: Mapping[str, Array]) -> tuple[Case, dict[str, Array]] | None:
    """The forward pass to compare with, and its inputs."""
    problem: Problem = case.problem
    if problem.signature.method not in _LINEAR or problem.updated or problem.is_empty:
        return None
    if case.data == "non_finite":
        return None
    if "db" in problem.operands:
        forward: Problem = bias_add(problem.operands["dy"].like(), problem.operands["db"])
        arrays = {"x": numpy.zeros_like(arrays["dy"])}
    else:
        forward = attrs.evolve(problem, kind="forward")
        unused = {"indices": None, "dy": None, "dx": None} if hasattr(problem, "pooling") else {}
        forward = attrs.evolve(forward, **unused)  # type: ignore[arg-type]
        forward = forward.with_operands({"y": forward.operands["y"].like()})
    stated = Case(forward, data=case.data, seed=case.seed + 1)
    return stated, {name: arrays.get(name, drawn) for name, drawn in stated.arrays().items()}


def mismatch(
    problem: Problem,
    backward: tuple[Mapping[str, Array], Mapping[str, Array]],
    forward: tuple[Mapping[str, Array], Mapping[str, Array]],
) -> str | None:
    """Each pass comes as all its operands' contents, and the bounds of its results."""
    gradient, operand = _LINEAR[problem.signature.method]
    dy, v = backward[0]["dy"].astype(float64), forward[0][operand].astype(float64)
    with numpy.errstate(all="ignore"):
        terms = forward[0]["y"].astype(float64) * dy, v * backward[0][gradient].astype(float64)
        slack = (abs(dy) * forward[1]["y"]).sum() + (abs(v) * backward[1][gradient]).sum()
        slack += sum(2**-45 * abs(each).sum() for each in terms)  # this check's own rounding
        left, right = (each.sum() for each in terms)
    if abs(left - right) > slack:
        return f"<y, dy> is {left}, but <{operand}, {gradient}> is {right}, not within {slack:.3g}"
    return None
