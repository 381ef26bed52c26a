"""Adds the cumulative sum to dnnbackend's conformance suite."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from dnnbackend_cumsum import CUMSUM, CumsumProblem, describe_cumsum

import dnnbackend as dnn
from dnnbackend.conformance import extend


def draw(builder: extend.CaseBuilder) -> extend.Case:
    x = builder.tensor(builder.image(0, 1, 2))
    problem = describe_cumsum(x, builder.pick(*range(x.rank)), builder.has("reverse"))
    return builder.case(problem)


def fixed(dtype: Any) -> Iterator[extend.Case]:
    yield extend.Case(describe_cumsum(dnn.TensorSpec((4, 16), dtype), 1, reverse=False))
    # A long sum reveals a 16-bit accumulator.
    yield extend.Case(describe_cumsum(dnn.TensorSpec((2, 1000), dtype), 1, reverse=False))


def terms(problem: CumsumProblem) -> int:
    return max(problem.x.shape[problem.axis], 1)


def bound(problem: CumsumProblem, given: extend.Context) -> dict[str, Any]:
    magnitude = np.nan_to_num(given.magnitudes(problem)["y"], posinf=0)
    return {"y": extend.sum_error(terms(problem), magnitude, problem.dtype)}


extend.register_checks(CUMSUM, extend.Checks(draw, bound, fixed, terms=terms))
