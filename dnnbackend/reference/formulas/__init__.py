"""Each operation, written close to its definition. In float64 these are the oracle.

A formula takes a problem and a namespace of its inputs and launch values, and gives a dict of
all that the operation writes.
"""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy

from dnnbackend.ops.problem import Problem
from dnnbackend.reference.formulas import (
    activation,
    batch_norm,
    convolution,
    ctc,
    lrn,
    pooling,
    rnn,
    tensor,
)
from dnnbackend.runtime.dtypes import Array, DType, float64, ignoring_float_errors

_FORMULAS: dict[str, Callable[[Any, SimpleNamespace], dict[str, Array]]] = {
    "convolve": convolution.convolve,
    "convolve_backward_data": convolution.convolve_backward_data,
    "convolve_backward_filter": convolution.convolve_backward_filter,
    "fused_convolve": convolution.fused_convolve,
    "convolve_backward_bias": tensor.bias_gradient,
    "separable_convolve": convolution.separable_convolve,
    "convolve_quantized": convolution.quantized,
    "matmul_quantized": convolution.quantized,
    "batch_norm_inference": batch_norm.inference,
    "batch_norm_training": batch_norm.training,
    "batch_norm_backward": batch_norm.backward,
    "pool": pooling.pool,
    "pool_training": pooling.pool_training,
    "pool_backward": pooling.pool_backward,
    "lrn": lrn.forward,
    "lrn_backward": lrn.backward,
    "rnn_forward": rnn.forward,
    "rnn_backward": rnn.backward,
    "ctc_loss": ctc.ctc_loss,
    "activate": activation.activate,
    "activate_backward": activation.activate_backward,
    "bias_add": tensor.bias_add,
    "elementwise": tensor.elementwise,
    "matmul": tensor.matmul,
    "concatenate": tensor.concatenate,
    "pad": tensor.pad,
    "slice": tensor.slice_,
    "transform": tensor.transform,
    "fill": tensor.fill,
}


def evaluate(
    problem: Problem, given: Mapping[str, Any], dtype: DType = float64
) -> dict[str, Array]:
    """Computes in `dtype` from operands and launch values by name. Nothing is rounded after."""
    if problem.is_empty:
        zeros = {name: numpy.zeros(problem.operands[name].shape) for name in problem.output_names}
        return zeros | {name: numpy.asarray(given[name], dtype) for name in problem.updated}
    arguments = {**dict.fromkeys(problem.signature.inputs), **given}
    for name in (*problem.input_names, *problem.updated):
        array = numpy.asarray(given[name])
        arguments[name] = array if name == "indices" else array.astype(dtype, copy=False)
    formula = _FORMULAS[problem.signature.method]
    return ignoring_float_errors(lambda: formula(problem, SimpleNamespace(**arguments)))
