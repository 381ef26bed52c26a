"""Each operation, written close to its definition. In float64 these are the oracle."""

# The list of built-in formulas. Importing a module registers its own.
from dnnbackend.reference.formulas import (  # noqa: F401
    activation,
    batch_norm,
    convolution,
    ctc,
    lrn,
    pooling,
    rnn,
    tensor,
)
from dnnbackend.reference.formulas.registry import evaluate as evaluate
