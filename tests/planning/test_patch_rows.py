"""The lowering that views a patch embedding as a convolution without strides."""

import pytest

import dnnbackend as dnn
from dnnbackend import ConvolutionDescriptor as Conv
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check


def last(*shape):
    return dnn.TensorSpec.packed(shape, "float32", "channels_last")


@pytest.mark.parametrize(
    ("window", "stride", "viewed"),
    [
        ((2, 3), (2, 3), (9, 2)),
        ((4, 2), (1, 2), (6, 4)),
        ((2, 6), 2, (36, 1)),
        ((4, 6), 1, (72, 1)),
    ],
)
def test_it_is_right_and_copies_nothing(reference, window, stride, viewed):
    x, w, conv = last(2, 3, 4, 6), last(5, 3, *window), Conv(stride=stride)
    plain = reference.problem("convolve", x, w, conv)
    parts = {"bias": dnn.TensorSpec((5,), "float32"), "side_input": plain.y, "activation": "gelu"}
    for problem in plain, reference.problem("fused_convolve", x, w, conv, **parts):
        assert "patch_rows" in check(reference, Case(problem))
        [step] = reference.plan(problem, algorithm="patch_rows").steps
        assert step.problem.w.shape == (5, *viewed, 1)


@pytest.mark.parametrize(
    ("x", "conv"),
    [
        (last(2, 4, 4, 7), Conv(stride=2)),
        (last(2, 4, 4, 6), Conv(stride=1)),
        (last(2, 4, 4, 6), Conv(((1, 0), (1, 0)), 2)),
        (last(2, 4, 4, 6), Conv(stride=2, flip_filter=True)),
        (last(2, 8, 4, 6), Conv(stride=2, groups=2)),
        (dnn.TensorSpec((2, 4, 4, 6), "float32"), Conv(stride=2)),
    ],
    ids=["left_over", "overlapping", "padded", "flipped", "grouped", "channels_first"],
)
def test_it_is_not_offered_where_no_view_would_do(reference, x, conv):
    problem = reference.problem("convolve", x, last(6, 4, 2, 2), conv)
    assert "patch_rows" not in [runner.name for runner in reference.runners(problem)]
