"""Hypothesis strategies for descriptors, and through `cases` for every operation's problems."""

from hypothesis import strategies as st

from dnnbackend.conformance.case import Case
from dnnbackend.conformance.families import convolution, lrn, pooling, rnn
from dnnbackend.conformance.registry import checks_for
from dnnbackend.conformance.scope import EVERYTHING, Scope
from dnnbackend.conformance.strategies.builder import (
    CaseBuilder,
    activations,
    channel_counts,
    images,
    optional_activations,
    strided_specs,
)
from dnnbackend.ops.lrn import LrnDescriptor
from dnnbackend.ops.pooling import PoolingDescriptor
from dnnbackend.ops.rnn_descriptor import RnnDescriptor
from dnnbackend.runtime.spec import Shape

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

lrn_descriptors = st.builds(
    LrnDescriptor, **{name: st.sampled_from(choices) for name, choices in lrn.SETTINGS.items()}
)


@st.composite
def convolution_shapes(draw: st.DrawFn, scope: Scope = EVERYTHING) -> convolution.Shapes:
    """The shapes of x and w, and a descriptor that suits them."""
    return convolution.draw_shapes(CaseBuilder(draw, scope))


@st.composite
def pooling_shapes(draw: st.DrawFn, scope: Scope = EVERYTHING) -> tuple[Shape, PoolingDescriptor]:
    """The shape of x, and a descriptor that suits it."""
    return pooling.draw_shape(CaseBuilder(draw, scope))


@st.composite
def rnn_descriptors(draw: st.DrawFn, scope: Scope = EVERYTHING) -> RnnDescriptor:
    """Small networks of every cell."""
    return rnn.draw_descriptor(CaseBuilder(draw, scope))


def cases(operation: str, scope: Scope = EVERYTHING) -> st.SearchStrategy[Case]:
    """A strategy for one operation's cases: problems, with launch values and a kind of data.

    Raises:
        InvalidArgumentError: The suite has no operation of that name.
    """
    checks = checks_for(operation)

    @st.composite
    def drawn(draw: st.DrawFn) -> Case:
        return checks.draw(CaseBuilder(draw, scope))

    return drawn()
