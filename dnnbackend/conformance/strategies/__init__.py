"""Hypothesis strategies for descriptors, and through `cases` for every operation's problems."""

from collections.abc import Callable

from hypothesis import strategies as st

from dnnbackend.arguments import suggest
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.strategies import convolution, layers, sequences, tensors
from dnnbackend.conformance.strategies.common import (
    Drawer,
    activations,
    channel_counts,
    images,
    optional_activations,
    strided_specs,
)
from dnnbackend.conformance.strategies.convolution import convolution_shapes
from dnnbackend.conformance.strategies.layers import lrn_descriptors, pooling_shapes
from dnnbackend.conformance.strategies.scope import EVERYTHING, Scope
from dnnbackend.conformance.strategies.sequences import rnn_descriptors
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.support import DnnSupport

__all__ = [
    "Scope",
    "activations",
    "cases",
    "channel_counts",
    "convolution_shapes",
    "images",
    "lrn_descriptors",
    "optional_activations",
    "pooling_shapes",
    "rnn_descriptors",
    "strided_specs",
]

# Each operation's case is drawn by the function of its name.
_FUNCTIONS = {**vars(convolution), **vars(layers), **vars(sequences), **vars(tensors)}
_DRAW: dict[str, Callable[[Drawer], Case]] = {
    name: _FUNCTIONS["slice_" if name == "slice" else name] for name in DnnSupport.OPERATIONS
}


def cases(operation: str, scope: Scope = EVERYTHING) -> st.SearchStrategy[Case]:
    """Problems for one method of `DnnSupport`, each with its launch values and kind of data."""
    if operation not in _DRAW:
        raise InvalidArgumentError(
            f"operation cannot be {operation!r}; {suggest(operation, _DRAW)}"
        )

    @st.composite
    def drawn(draw: st.DrawFn) -> Case:
        return _DRAW[operation](Drawer(draw, scope))

    return drawn()
