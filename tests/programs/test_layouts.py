"""A program takes its backend's layout, and transposes only at its edges."""

from functools import partial

import numpy as np
import pytest

import dnnbackend as dnn
from tests.helpers import convolution, get, put, randn, spec
from tests.programs.movement import (
    NeedsPacked,
    PrefersFirst,
    PrefersLast,
    contiguous,
    convolutions,
    convolved,
    copies,
    innermost,
    weights,
)
from tests.programs.networks import checked, drawn, drawn_norm, operations_of


def residual_network(support, x):
    for seed in range(2):
        y = support.batch_norm_inference(
            convolved(support, x, 6, seed=seed), drawn_norm(support, 6)
        )
        gate = convolved(support, support.adaptive_pool(y, "average", 1), 6, 1)
        y = support.elementwise("multiply", y, support.activate(gate, "sigmoid"))
        x = support.activate(support.elementwise("add", x, y), "relu")
        x = support.pool(support.pad(x, 1, mode="reflect"), dnn.PoolingDescriptor("max", 2))
    return support.reduce("mean", x, tuple(range(2, x.ndim)))


def speech(support, x):
    x = support.group_norm(convolved(support, x, 6, stride=2), 3, None, None, activation="gelu")
    x = support.activate(convolved(support, x, 6), "gelu")
    tokens = support.linear(
        support.layer_norm(x.permute((0, 2, 1)), None, None), weights(support, 6, 6)
    )
    positions = convolved(support, tokens.permute((0, 2, 1)), 6, 4, padding=2, groups=2)[..., :-1]
    tokens = support.elementwise(
        "add", tokens, support.activate(positions, "gelu").permute((0, 2, 1))
    )
    return support.layer_norm(tokens, None, None)


def convnext(support, x):
    x = convolved(support, x, 6)
    for seed in range(2):
        y = contiguous(support, convolved(support, x, 6, groups=6, seed=seed).permute((0, 2, 3, 1)))
        y = support.linear(support.layer_norm(y, None, None), weights(support, 6, 6))
        x = support.elementwise("add", x, contiguous(support, y.permute((0, 3, 1, 2))))
    return support.reduce("mean", x, (2, 3))


def transformer(support, x):
    patches = convolved(support, x, 6, 2, stride=2).reshape((2, 6, -1)).permute((0, 2, 1))
    tokens = support.layer_norm(patches, None, None)
    q, k, v = (
        support.linear(tokens, weights(support, 6, 6, seed=seed)).reshape((2, -1, 2, 3))
        for seed in range(3)
    )
    y = support.attention(*(contiguous(support, each.permute((0, 2, 1, 3))) for each in (q, k, v)))
    merged = contiguous(support, y.permute((0, 2, 1, 3))).reshape(tokens.shape)
    return support.linear(merged, weights(support, 6, 6))


def u_net(support, x):
    skip = support.activate(convolved(support, x, 6), "relu")
    low = convolved(support, support.pool(skip, dnn.PoolingDescriptor("max", 2)), 6)
    conv = dnn.ConvolutionDescriptor(stride=2)
    ups = (
        support.resize(low, (6, 6)),
        support.convolve_transposed(low, weights(support, 6, 6, 2, 2), conv),
    )
    return convolved(support, support.concatenate([skip, *ups]), 1)


@pytest.mark.parametrize(
    ("network", "shape"),
    [
        (residual_network, (2, 6, 8)),
        (residual_network, (2, 6, 6, 6)),
        (residual_network, (1, 6, 4, 4, 4)),
        (speech, (2, 6, 20)),
        (convnext, (2, 6, 5, 5)),
        (transformer, (2, 6, 4, 4)),
        (u_net, (2, 6, 6, 6)),
    ],
)
def test_a_channels_first_network_transposes_only_its_argument(network, shape):
    support = PrefersLast()
    program = checked(support, partial(network, support), drawn(support, *shape))
    assert operations_of(program).index("transform") == 0
    assert operations_of(program).count("transform") == 1
    for problem in convolutions(program):
        assert problem.layout == "channels_last" or problem.x.size == 6 * shape[0]
        assert problem.w.is_packed("channels_last")


def test_a_backend_that_says_nothing_keeps_what_the_function_wrote(reference):
    program = checked(reference, partial(convnext, reference), drawn(reference, 2, 6, 5, 5))
    assert {problem.layout for problem in convolutions(program)} == {"channels_first"}


def test_a_backend_may_prefer_channels_first():
    support = PrefersFirst()
    x = put(support, randn(2, 6, 6, 6), layout="channels_last")
    program = checked(support, partial(residual_network, support), x)
    assert {problem.layout for problem in convolutions(program)} == {"channels_first"}
    assert operations_of(program).count("transform") == 1


def test_a_wrong_preference_is_an_error():
    support = type("Confused", (PrefersLast,), {"LAYOUT": "nhwc"})()
    with pytest.raises(dnn.InvalidArgumentError, match="what preferred_layout returns cannot be"):
        support.compile(lambda x: convolved(support, x, 6), spec(2, 6, 5, 5))


def test_a_result_keeps_its_strides_and_is_transposed_while_it_is_small():
    support = NeedsPacked()

    def segment(x):
        return support.resize(convolved(support, convolved(support, x, 6), 6), (20, 20))

    program = checked(support, segment, drawn(support, 2, 6, 5, 5))
    assert program.results == (spec(2, 6, 20, 20),)
    assert [each.y.size for each in copies(program)] == [2 * 6 * 5 * 5] * 2


def test_a_result_that_goes_on_to_a_convolution_is_not_transposed_back():
    support = NeedsPacked()

    def stage(tokens):
        x = contiguous(support, support.layer_norm(tokens, None, None).permute((0, 3, 1, 2)))
        return x, support.reduce("mean", convolved(support, x, 6), (2, 3))

    assert len(copies(checked(support, stage, drawn(support, 2, 5, 5, 6)))) == 1


def test_live_filters_are_transposed_in_each_call():
    support = PrefersLast()
    w, conv = weights(support, 6, 6, 3, 3), dnn.ConvolutionDescriptor(padding=1)

    def twice(x):
        return support.convolve(support.convolve(x, w, conv), w, conv)

    program = checked(support, twice, x := drawn(support, 2, 6, 5, 5), freeze=False)
    assert [each.y.size for each in copies(program)].count(w.size) == 1
    support.transform(w, scale=2, out=w)
    np.testing.assert_allclose(get(program(x)), get(twice(x)), 1e-4, 1e-4)


def test_copies_that_would_save_nothing_are_not_made():
    support = PrefersLast()
    program = checked(support, lambda x: convolved(support, x, 6, 1), drawn(support, 2, 6, 5, 5))
    assert operations_of(program) == ["convolve"]


@pytest.mark.parametrize(("backend", "count"), [(PrefersLast, 0), (NeedsPacked, 1)])
def test_few_channels_are_read_as_they_are_if_the_backend_can(backend, count):
    support = backend()
    program = checked(support, partial(convnext, support), drawn(support, 2, 3, 5, 5))
    assert operations_of(program).count("transform") == count


def test_few_channels_are_transposed_for_a_lowering_that_copies_their_rows():
    support = PrefersLast().with_config(rules=[{"shape": "*x3x*", "algorithm": "im2col"}])
    program = checked(support, partial(convnext, support), drawn(support, 2, 3, 5, 5))
    assert innermost(convolutions(program)[0].x) == 1


def test_a_flattened_image_is_transposed_back_for_its_reader():
    support = NeedsPacked()

    def classify(x):
        y = convolved(support, convolved(support, x, 6), 6)
        return support.linear(y.reshape((2, -1)), weights(support, 3, 150))

    program = checked(support, classify, drawn(support, 2, 6, 5, 5))
    assert operations_of(program) == ["transform", "convolve", "convolve", "transform", "linear"]


def test_a_pinned_algorithm_keeps_its_layout():
    support = PrefersLast()
    w, conv = weights(support, 6, 6, 3, 3), dnn.ConvolutionDescriptor(padding=1)

    def function(x):
        for algorithm in None, None, None, "direct":
            x = support.convolve(x, w, conv, algorithm=algorithm)
        return x

    program = checked(support, function, drawn(support, 2, 6, 5, 5))
    assert [innermost(each.x) for each in convolutions(program)] == [1, 1, 1, 3]
    assert program.steps[-1].algorithm == "direct"


def test_a_step_keeps_the_layout_that_its_rule_is_for():
    rule = {"filter_shape": "5x*", "features": ["channels_last"], "algorithm": "direct"}
    support = PrefersFirst().with_config(rules=[rule])
    last = weights(support, 5, 6, 3, 3, layout="channels_last")

    def function(x):
        y = convolved(support, convolved(support, convolved(support, x, 6), 6), 6)
        return support.convolve(y, last, dnn.ConvolutionDescriptor())

    program = checked(support, function, put(support, randn(2, 6, 5, 5), layout="channels_last"))
    assert [innermost(each.x) for each in convolutions(program)] == [3, 3, 3, 1]
    assert program.steps[-1].algorithm == "direct"


@pytest.mark.backend("cuda")
@pytest.mark.parametrize(("allow_tf32", "layout"), [(True, "channels_last"), (False, None)])
def test_cuda_prefers_channels_last_for_float32_only_on_tensor_cores(support, allow_tf32, layout):
    problem = convolution(support, "convolve", (2, 8, 6, 6), (8, 8, 3, 3))
    assert support.with_config(allow_tf32=allow_tf32).preferred_layout(problem) == layout


def test_16_bit_networks_take_the_layout_that_their_backend_prefers(support):
    x = put(support, randn(2, 8, 6, 6), dtype="float16")

    def function(x):
        y = support.activate(convolved(support, x, 8), "relu")
        y = support.concatenate([y, convolved(support, y, 8, 1)])
        return convolved(support, support.pool(y, dnn.PoolingDescriptor("max", 2)), 8)

    program = support.compile(function, x)
    np.testing.assert_allclose(get(program(x)), get(function(x)), 2**-8, 2**-8)
    for problem in convolutions(program):
        assert problem.layout == (support.preferred_layout(problem) or "channels_first")
