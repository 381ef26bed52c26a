"""How far each element of a right answer may lie from the oracle's.

A family's bound gives the error before the result is rounded to its type. `allowed` adds that
rounding.
"""

from collections.abc import Mapping
from typing import Any

import numpy

from dnnbackend.conformance.bounds.model import UNDECIDED, Context, rounding
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.registry import checks_for
from dnnbackend.planning.runner import Trait
from dnnbackend.runtime.dtypes import FLOATS, Array, float64


def allowed(
    case: Case, given: Mapping[str, Any], expected: Mapping[str, Array], traits: frozenset[Trait]
) -> dict[str, Array]:
    """The largest error of each element."""
    problem = case.problem
    if problem.is_empty:
        return {name: numpy.zeros_like(values) for name, values in expected.items()}
    wide: dict[str, Any] = {**dict.fromkeys(problem.absent_names), **given}
    for name in (given.keys() & problem.operands.keys()) - set(problem.INDEX_OPERANDS):
        wide[name] = given[name].astype(float64)
    context = Context(**wide, traits=traits, exact=case.data == Data.INTEGERS)
    with numpy.errstate(all="ignore"):
        errors = checks_for(problem.op.name).bound(problem, context)
        bounds = {}
        for name, values in expected.items():
            dtype = problem.operands[name].dtype
            last = rounding(values.astype(float64), dtype) if dtype in FLOATS else 0
            error = errors[name]
            bound = numpy.where(error == UNDECIDED, error, numpy.maximum(error + last, 0))
            bounds[name] = numpy.broadcast_to(bound, values.shape)
    return bounds
