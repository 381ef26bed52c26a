"""Drawn problems that MIOpen takes as they are, which the general strategies seldom reach."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend.conformance import strategies
from dnnbackend.conformance.case import Data
from dnnbackend.rocm.activation import translate
from tests.rocm.helpers import (
    batch_norm_passes,
    has_opencl_convolutions,
    names,
    norm,
    pooling_passes,
    right_runners,
    spec,
)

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
    assert "unfused" in compiled
    assert any(name.startswith("fusion_") for name in compiled) or not has_opencl_convolutions(
        support
    )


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


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("shape", "activation"),
    [
        ((3, 2, 5, 3), "relu"),
        ((1, 2), "relu"),
        ((70, 2, 13, 16), None),
        ((3, 2, 28, 28), None),
        ((2, 2, 4, 16, 16), "relu"),
        ((2, 2, 66, 66), None),
    ],
    ids=str,
)
def test_each_of_the_spatial_training_kernels(support, shape, dtype, activation):
    for problem in batch_norm_passes(support, spec(*shape, dtype=dtype), norm(2), activation):
        assert ("fusion_na" if activation else "miopen") in right_runners(support, problem)


def test_per_activation_training(support):
    x, parameters = spec(5, 2, 3, 3), norm(2, 3, 3)
    for problem in batch_norm_passes(support, x, parameters):
        assert "miopen" in right_runners(support, problem)
    training, _ = batch_norm_passes(support, x, parameters, "tanh")
    assert "fusion_na" in right_runners(support, training)


@pytest.mark.parametrize("mode", ["sigmoid", "tanh", "leaky_relu", "elu", "softplus"])
def test_each_slope_alone_and_fused(support, mode):
    x = spec(3, 2, 5, 3)
    assert "miopen" in right_runners(support, support.problem("activate_backward", x, x, x, mode))
    assert "fusion_na" in right_runners(support, batch_norm_passes(support, x, norm(2), mode)[1])


def test_miopen_is_first_for_batch_norm_unless_it_deviates(support):
    x = spec(3, 2, 5, 3)
    training, backward = batch_norm_passes(support, x, norm(2))
    unsaved = support.problem("batch_norm_backward", x, x, norm(2))
    chosen = [support.plan(problem).algorithm for problem in (training, backward, unsaved)]
    assert chosen == ["kernel", "miopen", "kernel"]
    assert "miopen" in right_runners(support, unsaved)
    assert support.plan(unsaved, algorithm="miopen").traits == {"one_pass_variance"}


@pytest.mark.parametrize(
    ("mode", "size", "shape"),
    [
        ("cross_channel", 5, (2, 40, 3, 5)),
        ("cross_channel", 4, (2, 4, 2, 3, 4)),
        ("within_channel", 3, (2, 2, 19, 21)),
        ("within_channel", 4, (1, 2, 3, 7)),
    ],
)
def test_lrn(support, mode, size, shape):
    x, lrn = spec(*shape), dnn.LrnDescriptor(size, mode=mode)
    assert "miopen" in right_runners(support, support.problem("lrn", x, lrn))
    assert "miopen" in right_runners(support, support.problem("lrn_backward", x, x, x, lrn))


def test_pooling_with_gradients(support):
    plain = strategies.pooling_shapes().filter(
        lambda drawn: drawn[0][0] and len(drawn[0]) > 3 and not drawn[1].ceil_mode
    )

    @settings(max_examples=settings().max_examples // 2)
    @given(plain, kernel_types, finite_data)
    def agrees(shapes, dtype, data):
        for problem in pooling_passes(support, spec(*shapes[0], dtype=dtype), shapes[1]):
            assert right_runners(support, problem, data)
            if "asymmetric" not in problem.features and dtype == "float32":
                assert support.plan(problem).algorithm == "miopen"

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


def test_very_many_tiny_channels_are_left_to_our_kernel(support):
    for channels, offered in (2**16 - 1, True), (2**16, False):
        for problem in batch_norm_passes(support, spec(2, channels, 1, 1), norm(channels)):
            assert ("miopen" in names(support, problem)) == offered
