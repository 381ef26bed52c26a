"""How far each element of a right answer may lie from the oracle's.

A bound function gives the error before the result is rounded to its type. `allowed` adds that
rounding.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy

from dnnbackend.conformance.bounds import normalisation, pointwise, sequences, sums
from dnnbackend.conformance.bounds.model import Context, Errors, rounding
from dnnbackend.conformance.case import Case, Data
from dnnbackend.planning.runner import Trait
from dnnbackend.runtime.dtypes import FLOATS, Array, float64

_BOUNDS: dict[str, Callable[[Any, Context], Errors]] = {
    "convolve": sums.linear,
    "convolve_backward_data": sums.linear,
    "convolve_backward_filter": sums.linear,
    "convolve_backward_bias": sums.linear,
    "matmul": sums.linear,
    "fused_convolve": sums.fused,
    "separable_convolve": sums.separable,
    "convolve_quantized": sums.quantized,
    "matmul_quantized": sums.quantized,
    "pool": sums.pool,
    "pool_training": sums.pool,
    "pool_backward": sums.pool,
    "batch_norm_inference": normalisation.batch_norm_inference,
    "batch_norm_training": normalisation.batch_norm_training,
    "batch_norm_backward": normalisation.batch_norm_backward,
    "lrn": normalisation.lrn,
    "lrn_backward": normalisation.lrn_backward,
    "rnn_forward": sequences.rnn,
    "rnn_backward": sequences.rnn,
    "ctc_loss": sequences.ctc,
    "activate": pointwise.activate,
    "activate_backward": pointwise.activate_backward,
    "elementwise": pointwise.elementwise,
    "transform": pointwise.transform,
    "bias_add": pointwise.rounded_once,
    "concatenate": pointwise.copied,
    "pad": pointwise.copied,
    "slice": pointwise.copied,
}


def allowed(
    case: Case, given: Mapping[str, Any], expected: Mapping[str, Array], traits: frozenset[Trait]
) -> dict[str, Array]:
    """The largest error of each element."""
    problem = case.problem
    if problem.is_empty:
        return {name: numpy.zeros_like(values) for name, values in expected.items()}
    wide = {
        n: v.astype(float64) if n in problem.operands and n != "indices" else v
        for n, v in given.items()
    }
    absent = dict.fromkeys(problem.signature.inputs)
    context = Context(**{**absent, **wide}, traits=traits, exact=case.data == Data.INTEGERS)
    with numpy.errstate(all="ignore"):
        errors = _BOUNDS[problem.signature.method](problem, context)
        bounds = {}
        for name, values in expected.items():
            dtype = problem.operands[name].dtype
            last = rounding(values, dtype) if dtype in FLOATS else 0
            bounds[name] = numpy.broadcast_to(numpy.maximum(errors[name] + last, 0), values.shape)
    return bounds
