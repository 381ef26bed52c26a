"""Each built-in family's cases and error bounds. These modules must import without hypothesis."""

# The list of built-in checks. Importing a module registers its own.
from dnnbackend.conformance.families import (  # noqa: F401
    activation,
    batch_norm,
    bias,
    composite,
    convolution,
    ctc,
    fused_convolution,
    lrn,
    matmul,
    pooling,
    rnn,
    tensor,
)
