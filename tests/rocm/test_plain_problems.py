"""Drawn problems that MIOpen takes as they are, which the general strategies seldom reach."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend.conformance import strategies
from dnnbackend.conformance.case import Data
from dnnbackend.rocm.activation import translate
from tests.rocm.helpers import norm, right_runners, spec

pytestmark = pytest.mark.backend("rocm")

kernel_types = st.sampled_from(["float32", "float16"])
finite_data = st.sampled_from([Data.NORMAL, Data.INTEGERS])


def images(ranks):
    return strategies.images(st.sampled_from(ranks)).filter(lambda shape: shape[0])


@st.composite
def fusable_shapes(draw):
    """Square filters, as MIOpen's direct kernel wants, on sizes that span several of its tiles."""
    window, stride = draw(st.sampled_from([3, 1, 5, 7, 2])), draw(st.sampled_from([1, 1, 2]))
    pad = draw(st.sampled_from([window // 2, 0, 1]))
    sizes = [max(window - 2 * pad, 1) + draw(st.integers(0, 36)) for _ in range(2)]
    channels, filters = draw(strategies.channel_counts), draw(strategies.channel_counts)
    conv = dnn.ConvolutionDescriptor(
        pad, stride, draw(st.sampled_from([1, 1, 1, 2])) if window == 1 else 1
    )
    return (draw(st.integers(1, 3)), channels, *sizes), (filters, channels, window, window), conv


def test_fused_convolution(support):
    compiled = set()
    general = strategies.convolution_shapes().filter(lambda shapes: len(shapes[0]) == 4)

    @given(fusable_shapes() | general, st.data())
    def agrees(shapes, data):
        (x, w, conv), draw = shapes, data.draw
        y, layout = conv.output_shape(x, w), draw(st.sampled_from([*dnn.Layout, "channels_first"]))
        problem = support.problem(
            "fused_convolve",
            spec(*x, layout=layout),
            spec(*w, layout=layout),
            conv,
            bias=draw(st.sampled_from([spec(w[0]), None])),
            batch_norm=draw(st.sampled_from([norm(w[0]), None, norm(*y[1:])])),
            activation=draw(strategies.optional_activations),
        )
        compiled.update(right_runners(support, problem, draw(finite_data)))

    agrees()
    assert any(name.startswith("fusion_") for name in compiled)


def test_batch_norm(support):
    @given(images([2, 0, 1, 3]), kernel_types, st.booleans(), strategies.optional_activations)
    def agrees(shape, dtype, spatial, activation):
        x, parameters = spec(*shape, dtype=dtype), norm(*(shape[1:2] if spatial else shape[1:]))
        problem = support.problem("batch_norm_inference", x, parameters, activation=activation)
        ran = right_runners(support, problem)
        if not problem.activation:
            assert "miopen" in ran
        elif translate(problem.activation, x.dtype):
            assert "fusion_na" in ran

    agrees()


def test_pooling(support):
    @given(strategies.pooling_shapes(), kernel_types, st.sampled_from(Data))
    def agrees(shapes, dtype, data):
        problem = support.problem("pool", spec(*shapes[0], dtype=dtype), shapes[1])
        ran = right_runners(support, problem, data)
        plain = problem.features <= {"padding", "stride"} and problem.x.rank > 3
        if plain and not problem.is_empty and data != Data.NON_FINITE:
            assert "miopen" in ran

    agrees()


def test_activation(support):
    @given(images([2, 0, 3]), kernel_types, strategies.activations(), st.sampled_from(Data))
    def agrees(shape, dtype, activation, data):
        problem = support.problem("activate", spec(*shape, dtype=dtype), activation)
        ran = right_runners(support, problem, data)
        assert support.plan(problem).algorithm == "kernel"
        if translate(activation, problem.dtype) and data != Data.NON_FINITE:
            assert "miopen" in ran

    agrees()
