"""dnnbackend's operations in PyTorch. It uses only the public API; see docs/integrating.md."""

from dnnbackend.errors import from_extra

with from_extra("torch", "torch"):
    from dnnbackend.torch import flops  # noqa: F401, as it registers its formulas
    from dnnbackend.torch.bridge import backend_for, configure
    from dnnbackend.torch.convolution import convolve, convolve_transposed, fused_convolve
    from dnnbackend.torch.ctc import ctc_loss
    from dnnbackend.torch.modules import convert, revert
    from dnnbackend.torch.normalisation import batch_norm, lrn
    from dnnbackend.torch.pooling import pool
    from dnnbackend.torch.recurrent import rnn

__all__ = [
    "backend_for",
    "batch_norm",
    "configure",
    "convert",
    "convolve",
    "convolve_transposed",
    "ctc_loss",
    "fused_convolve",
    "lrn",
    "pool",
    "revert",
    "rnn",
]
