import re

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Data
from tests.helpers import KINDS, convolution
from tests.rocm.helpers import right_runners, solutions

pytestmark = pytest.mark.backend("rocm")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", dnn.Layout)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("axes", [2, 3])
def test_miopen_takes_it_as_it_is(support, kind, layout, dtype, axes):
    x, w = (2, 4, *[5] * axes), (6, 2, *[3] * axes)
    support = support.with_config(denied_algorithms=["depthwise*", "im2col", "*_layout", "as_*"])
    problem = convolution(support, kind, x, w, dtype, layout, padding=1, groups=2)
    offered = solutions(support, problem)
    assert support.plan(problem).algorithm in offered
    assert set(offered) <= right_runners(support, problem)
    assert all(re.fullmatch(r"(gemm|direct|fft|winograd|implicit_gemm)_\d+", n) for n in offered)


@pytest.mark.parametrize("layout", dnn.Layout)
def test_int8_gives_int32(support, layout):
    problem = convolution(support, "convolve", (2, 4, 5, 5), (4, 4, 3, 3), "int8", layout)
    assert solutions(support, problem)[0] in right_runners(support, problem)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((2, 1, 7, 7), (4, 1, 3, 3)),
        ((2, 4, 3, 3), (1, 4, 3, 3)),
        ((2, 4, 3, 3, 3), (4, 4, 1, 1, 1)),
        ((2, 4, 3, 3, 3), (4, 4, 3, 3, 3)),
    ],
)
def test_an_operand_whose_strides_fit_both_layouts(support, kind, x, w):
    problem = convolution(support, kind, x, w, layout="channels_last")
    assert right_runners(support, problem, Data.INTEGERS)
    assert "strided" in problem.features or solutions(support, problem)


@pytest.mark.parametrize("kind", KINDS)
def test_float64_runs_through_im2col(support, kind):
    problem = convolution(support, kind, (2, 2, 4, 4), (2, 2, 3, 3), "float64")
    assert support.plan(problem).algorithm == "im2col"
    assert "im2col" in right_runners(support, problem)


def test_only_a_deterministic_support_vouches_for_every_solution(support):
    problem = convolution(support, "convolve_backward_filter", (2, 4, 5, 5), (4, 4, 3, 3))
    for runner in support.convolution_runners(problem):
        assert runner.deterministic == runner.name.startswith(("direct", "fft"))
    with support.with_config(deterministic=True) as strict:
        assert strict.handle is not support.handle
        assert all(runner.deterministic for runner in strict.convolution_runners(problem))
        assert set(solutions(strict, problem)) <= right_runners(strict, problem)


def test_without_scratch_a_later_solution_serves(support):
    problem = convolution(support, "convolve", (2, 4, 5, 5), (4, 4, 3, 3))
    with support.with_config(scratch_limit=0) as frugal:
        assert frugal.plan(problem).algorithm in solutions(frugal, problem)
        assert frugal.plan(problem).scratch_bytes == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step", [2**31 - 1, 2**32 + 1])
def test_a_huge_stride_or_dilation_is_not_truncated(support, kind, step):
    x, w = (2, 2, 4, 4), (2, 2, 1, 2)
    problem = convolution(support, kind, x, w, stride=(1, step), dilation=(step, 1))
    assert solutions(support, problem)[0] in right_runners(support, problem, Data.INTEGERS)


def test_a_huge_padding_is_kept_from_miopen(support):
    x = support.device.to_device(numpy.ones((1, 1, 1, 4), "float32"))
    conv = dnn.ConvolutionDescriptor(padding=(0, 2**32), stride=(1, 2**32))
    plan = support.plan(support.problem("convolve", x, x, conv))
    assert "fewer than 1,073,741,824 positions" in plan.passed_over["convolution_runners"]
    assert plan(x, x).numpy().ravel().tolist() == [0, 4, 0]


def test_a_batch_beyond_32_bit_indices_is_sliced(support):
    problem = convolution(support, "convolve", (4096, 64, 128, 128), (1, 64, 1, 1))
    assert solutions(support, problem) == []
    assert support.runners(problem)[0].name == "batch_slices"


def test_a_transposed_convolution_fills_what_no_window_covers(support):
    dy, w = (support.device.to_device(numpy.ones((1, 1, n, n), "float32")) for n in (2, 1))
    conv, expected = dnn.ConvolutionDescriptor(stride=2), numpy.zeros((4, 4))
    expected[::2, ::2] = 1
    for name in solutions(support, support.problem(KINDS[1], dy, w, conv, (1, 1, 4, 4))):
        dx = support.device.to_device(numpy.full((1, 1, 4, 4), numpy.nan, "float32"))
        support.convolve_backward_data(dy, w, conv, dx.shape, out=dx, algorithm=name)
        assert (dx.numpy()[0, 0] == expected).all(), name
