"""Each operation, written close to its definition. In float64 these are the oracle."""

# The list of built-in formulas. Importing a module registers its own.
from dnnbackend.reference.formulas import (  # noqa: F401
    activation,
    adaptive_pooling,
    attention,
    batch_norm,
    convolution,
    cross_entropy,
    ctc,
    linear,
    lrn,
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
from dnnbackend.reference.formulas.registry import evaluate as evaluate
