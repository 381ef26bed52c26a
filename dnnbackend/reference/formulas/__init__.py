"""Each operation, written close to its definition. In float64 these are the oracle.

A formula takes a problem and a namespace of its inputs and launch values, and gives a dict of
all that the operation writes.
"""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy

from dnnbackend.ops.problem import Problem
from dnnbackend.reference.formulas import activation, batch_norm, convolution, pooling, tensor
from dnnbackend.runtime.dtypes import Array, DType, float64

_FORMULAS: dict[str, Callable[[Any, SimpleNamespace], dict[str, Array]]] = {
    "convolve": convolution.convolve,
    "convolve_backward_data": convolution.convolve_backward_data,
    "convolve_backward_filter": convolution.convolve_backward_filter,
    "fused_convolve": convolution.fused_convolve,
    "batch_norm_inference": batch_norm.inference,
    "pool": pooling.pool,
    "activate": activation.activate,
    "elementwise": tensor.elementwise,
    "transform": tensor.transform,
    "fill": tensor.fill,
}


def evaluate(
    problem: Problem, given: Mapping[str, Any], dtype: DType = float64
) -> dict[str, Array]:
    """Computes in `dtype` from operands and launch values by name. Nothing is rounded after."""
    arguments = {**dict.fromkeys(problem.signature.inputs), **given}
    for name in (*problem.input_names, *problem.updated):
        arguments[name] = numpy.asarray(given[name]).astype(dtype, copy=False)
    with numpy.errstate(all="ignore"):  # NaN and infinity are results like any other
        return _FORMULAS[problem.signature.method](problem, SimpleNamespace(**arguments))
