"""dnnbackend's operations in PyTorch. It uses only the public API; see docs/integrating.md."""

from dnnbackend.errors import from_extra

with from_extra("torch", "torch"):
    from dnnbackend.torch import flops  # noqa: F401, as it registers its formulas
    from dnnbackend.torch.activation import activate, log_softmax, softmax
    from dnnbackend.torch.attention import scaled_dot_product_attention
    from dnnbackend.torch.bridge import backend_for, configure
    from dnnbackend.torch.classification import cross_entropy
    from dnnbackend.torch.compiler import Explanation, explain
    from dnnbackend.torch.convolution import convolve, convolve_transposed, fused_convolve
    from dnnbackend.torch.ctc import ctc_loss
    from dnnbackend.torch.fully_connected import linear
    from dnnbackend.torch.modules import convert, revert
    from dnnbackend.torch.normalisation import batch_norm, lrn
    from dnnbackend.torch.pooling import pool
    from dnnbackend.torch.recurrent import rnn
    from dnnbackend.torch.reductions import amax, amin, mean, sum
    from dnnbackend.torch.resampling import adaptive_avg_pool, adaptive_max_pool, interpolate, pad
    from dnnbackend.torch.sample_norms import group_norm, instance_norm, layer_norm, rms_norm

__all__ = [
    "Explanation",
    "activate",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "amax",
    "amin",
    "backend_for",
    "batch_norm",
    "configure",
    "convert",
    "convolve",
    "convolve_transposed",
    "cross_entropy",
    "ctc_loss",
    "explain",
    "fused_convolve",
    "group_norm",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "linear",
    "log_softmax",
    "lrn",
    "mean",
    "pad",
    "pool",
    "revert",
    "rms_norm",
    "rnn",
    "scaled_dot_product_attention",
    "softmax",
    "sum",
]
