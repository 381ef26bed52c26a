"""Our reductions and transposes, on problems large enough to take several tiles or launches."""

import random

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.gpu.kernels.axes import radix_fields
from dnnbackend.gpu.kernels.image import channel_lanes
from dnnbackend.ops.batch_norm import batch_norm_backward, batch_norm_inference, batch_norm_training
from tests.helpers import spec

FIRST, LAST = "channels_first", "channels_last"
on_gpus = pytest.mark.backend("rocm", "cuda")


@pytest.fixture
def ours(support):
    return support.with_config(denied_algorithms=["cudnn", "miopen", "fusion_*", "as_*", "unfused"])


def is_split(support, problem):
    return support.plan(problem, algorithm="kernel").scratch_bytes > 0


@on_gpus
@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "split"),
    [
        ((3, 44, 37, 35), "float16", LAST, True),
        ((5, 3, 76, 75), "float32", FIRST, True),
        ((24, 37, 7, 7), "bfloat16", FIRST, False),
        ((300, 12), "float32", FIRST, False),
    ],
)
def test_batch_norm_with_ragged_tiles(ours, shape, dtype, layout, split):
    x, p = spec(*shape, dtype=dtype, layout=layout), spec(shape[1])
    fused = x, 1e-5, "relu"
    inference = batch_norm_inference(x, p, p, p, p, *fused)
    training = batch_norm_training(x, p, p, p, p, *fused)
    backward = batch_norm_backward(x, x, p, p, None, None, p, p, None, *fused, False)
    assert is_split(ours, training) == is_split(ours, backward) == split
    assert "kernel" in check(ours, Case(inference))
    assert "kernel" in check(ours, Case(training, data=Data.LARGE_MEAN))
    assert "kernel" in check(ours, Case(backward))


@on_gpus
@pytest.mark.parametrize(
    ("dtype", "size", "mean", "first"),
    [
        ("float32", 1, 1e6, 0),
        ("float32", 1, 0, 1e5),
        ("float32", 1e30, 0, 0),
        ("float32", 1e-30, 0, 0),
        ("float64", 1, 0, 1e5),
    ],
)
def test_statistics_keep_their_digits(support, dtype, size, mean, first):
    x = numpy.random.default_rng(0).normal(mean, size, (5, 3, 76, 75)).astype(dtype)
    x[0, :, 0, 0] += first
    ones = support.device.to_device(numpy.ones(3, dtype))
    norm = dnn.BatchNorm(ones, ones, epsilon=0)
    got = support.batch_norm_training(support.device.to_device(x), norm, algorithm="kernel")
    exact, digits = x.astype(numpy.longdouble), 16 * numpy.finfo(dtype).eps
    for result, want in zip(
        got[1:], (exact.mean((0, 2, 3)), 1 / exact.std((0, 2, 3))), strict=True
    ):
        numpy.testing.assert_allclose(result.numpy(), want, rtol=digits)


@on_gpus
@pytest.mark.parametrize(
    ("shape", "layout", "window", "stride"),
    [
        ((3, 40, 7, 7), LAST, 7, 7),
        ((3, 41, 7, 7), FIRST, 7, 7),
        ((2, 6, 20, 17), LAST, (6, 7), 5),
    ],
)
def test_wide_averages(ours, shape, layout, window, stride):
    x = spec(*shape, dtype="float16", layout=layout)
    problem = ours.problem("pool", x, dnn.PoolingDescriptor("average", window, stride))
    assert "kernel" in check(ours, Case(problem))


@on_gpus
@pytest.mark.parametrize(("pitch", "lanes"), [(40, 8), (20, 4), (17, 1)])
def test_pooling_moves_vectors_of_a_slice_of_the_channels(ours, pitch, lanes):
    x = dnn.TensorSpec((2, 16, 6, 6), "float16", (36 * pitch, 1, 6 * pitch, pitch))
    y = dnn.TensorSpec((2, 16, 3, 3), "float16", (9 * 24, 1, 3 * 24, 24))
    problem = ours.problem("pool", x, dnn.PoolingDescriptor("max", 3, 2, 1), out=y)
    assert channel_lanes(problem) == (lanes, True)
    assert "kernel" in check(ours, Case(problem, data=Data.NON_FINITE))


@on_gpus
def test_large_channels_first_pooling(ours):
    x, pooling = spec(2, 12, 80, 71, dtype="float16"), dnn.PoolingDescriptor("max", 3, 1, 1)
    forward = ours.problem("pool_training", x, pooling)
    backward = ours.problem("pool_backward", x, x, x, pooling, reserve=forward.indices)
    for problem in forward, backward:
        assert "kernel" in check(ours, Case(problem, data=Data.INTEGERS))


@on_gpus
def test_a_split_bias_gradient_accumulates_once(ours):
    problem = ours.problem("convolve_backward_bias", spec(4, 12, 33, 33, layout=LAST))
    problem = problem.with_operands({}, accumulate=True)
    assert is_split(ours, problem)
    assert "kernel" in check(ours, Case(problem, data=Data.INTEGERS))


@on_gpus
@pytest.mark.parametrize(
    ("shape", "layout", "dtypes"),
    [
        ((3, 72, 10, 10), FIRST, ("float16", "float16")),
        ((2, 3, 57, 57), FIRST, ("float32", "bfloat16")),
        ((40, 50, 3, 3), LAST, ("int8", "float64")),
        ((2, 136, 88, 88), LAST, ("bfloat16", "bfloat16")),
    ],
)
def test_a_copy_to_the_other_layout(ours, shape, layout, dtypes):
    x, other = spec(*shape, dtype=dtypes[0], layout=layout), FIRST if layout == LAST else LAST
    problem = ours.problem("transform", x, layout=other, dtype=dtypes[1])
    assert "kernel" in check(ours, Case(problem))


def test_a_radix_is_exact_up_to_the_largest_item():
    rng, limit = random.Random(0), 2**31 - 1
    for size in [*range(1, 300), *(rng.randrange(1, limit) for _ in range(300)), 2**30, limit]:
        shift, multiplier = divmod(radix_fields(size)[1], 2**32)
        last_multiple = limit // size * size
        for item in 0, size - 1, size, last_multiple - 1, last_multiple, limit:
            assert item * multiplier >> shift == item // size
