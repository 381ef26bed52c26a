"""Hypothesis strategies for descriptors and cases. `CASES` has one for each operation."""

from hypothesis import strategies as st

from dnnbackend.conformance.case import Case
from dnnbackend.conformance.strategies import convolution, layers, sequences, tensors
from dnnbackend.conformance.strategies.common import (
    activations,
    channel_counts,
    images,
    optional_activations,
)
from dnnbackend.conformance.strategies.convolution import convolution_shapes
from dnnbackend.conformance.strategies.layers import lrn_descriptors, pooling_shapes
from dnnbackend.conformance.strategies.sequences import rnn_descriptors
from dnnbackend.runtime.dtypes import int8

__all__ = [
    "CASES",
    "activations",
    "channel_counts",
    "convolution_shapes",
    "images",
    "lrn_descriptors",
    "optional_activations",
    "pooling_shapes",
    "rnn_descriptors",
]

CASES: dict[str, st.SearchStrategy[Case]] = {
    "convolve": convolution.convolutions("forward"),
    "convolve_backward_data": convolution.convolutions("backward_data"),
    "convolve_backward_filter": convolution.convolutions("backward_filter"),
    "convolve_backward_bias": convolution.bias_gradients(),
    "fused_convolve": convolution.fused_convolutions(),
    "convolve_int8": convolution.convolutions("forward", st.just(int8)),
    "fused_convolve_int8": convolution.fused_convolutions(st.just(int8)),
    "separable_convolve": convolution.separable_convolutions(),
    "convolve_quantized": convolution.quantized_convolutions(),
    "batch_norm_inference": layers.batch_norms("inference"),
    "batch_norm_training": layers.batch_norms("training"),
    "batch_norm_backward": layers.batch_norms("backward"),
    "pool": layers.poolings("forward"),
    "pool_training": layers.poolings("training"),
    "pool_backward": layers.poolings("backward"),
    "lrn": layers.lrns("forward"),
    "lrn_backward": layers.lrns("backward"),
    "rnn_forward": sequences.rnns(backward=False),
    "rnn_backward": sequences.rnns(backward=True),
    "ctc_loss": sequences.ctc_cases(),
    "activate": tensors.activation_cases("forward"),
    "activate_backward": tensors.activation_cases("backward"),
    "bias_add": tensors.bias_additions(),
    "elementwise": tensors.elementwise_cases(),
    "matmul": tensors.matmuls(quantized=False),
    "matmul_quantized": tensors.matmuls(quantized=True),
    "concatenate": tensors.concatenations(),
    "pad": tensors.borders("pad"),
    "slice": tensors.borders("slice"),
    "transform": tensors.transforms(),
}
