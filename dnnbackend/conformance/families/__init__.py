"""Each built-in family's cases and error bounds. These modules must import without hypothesis."""

# The list of built-in checks. Importing a module registers its own.
from dnnbackend.conformance.families import (  # noqa: F401
    activation,
    adaptive_pooling,
    attention,
    batch_norm,
    bias,
    composite,
    convolution,
    cross_entropy,
    ctc,
    fused_convolution,
    linear,
    lrn,
    matmul,
    norm,
    padding,
    pooling,
    reduce,
    resize,
    rnn,
    softmax,
    tensor,
    transposed_convolution,
)
