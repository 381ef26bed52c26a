"""Each test is named after a fault of MIOpen, and checks that it does not reach our users."""

import numpy
import pytest

import dnnbackend as dnn
from tests.rocm.helpers import convolution, names, norm, right_runners, solutions, spec

pytestmark = pytest.mark.backend("rocm")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["convolve_backward_data", "convolve_backward_filter"])
def test_gemm_sums_gradients_in_16_bits(support, kind, dtype):
    problem = convolution(support, kind, (5, 8, 7, 7), (8, 8, 3, 3), dtype)
    assert solutions(support, problem)[0] in right_runners(support, problem)


def test_im2col_counts_in_32_bits(support):
    problem = convolution(
        support, "convolve", (1, 256, 11, 146, 258), (256, 256, 3, 3, 3), "float16"
    )
    offered = solutions(support, problem)
    assert offered
    assert not any(name.startswith("gemm") for name in offered)


@pytest.mark.parametrize("kind", ["convolve", "convolve_backward_data"])
def test_the_naive_kernels_grid_overflows(support, kind):
    problem = convolution(support, kind, (2**16, 256, 1, 2), (256, 256, 1, 1))
    assert not {"direct_85", "direct_86"} & set(solutions(support, problem))


@pytest.mark.parametrize("kind", ["convolve", "convolve_backward_filter"])
def test_im2col_skips_channels_under_a_far_reaching_filter(support, kind):
    problem = convolution(support, kind, (1, 4, 194, 22), (2, 4, 17, 11), dilation=(12, 2))
    assert solutions(support, problem)[0] in right_runners(support, problem)


def test_im2col_overruns_shared_memory_under_a_wide_filter(support):
    problem = convolution(support, "convolve", (1, 4, 8, 18), (2, 4, 1, 11))
    assert not any(name.startswith("gemm") for name in solutions(support, problem))


def test_fusion_ignores_groups(support):
    x, w, conv = spec(1, 2, 1, 1), spec(2, 1, 1, 1), dnn.ConvolutionDescriptor(groups=2)
    problem = support.problem("fused_convolve", x, w, conv, bias=spec(2))
    assert "unfused" in right_runners(support, problem)


def test_batch_norm_fusion_ignores_the_layout(support):
    x = spec(2, 3, 4, 4, layout="channels_last")
    problem = support.problem("batch_norm_inference", x, norm(3), activation="relu")
    assert "kernel" in right_runners(support, problem)


def test_max_pooling_loses_nan_unless_deviations_are_forbidden(support):
    x = support.device.to_device(numpy.array([[[[1, numpy.nan]]]], "float32"))
    pooling = dnn.PoolingDescriptor("max", (1, 2))
    assert support.plan(support.problem("pool", x, pooling)).traits == {"non_finite"}
    with support.with_config(allow_deviations=False) as strict:
        assert numpy.isnan(strict.pool(x, pooling).numpy().item())


def test_power_is_zero_for_a_negative_base(support):
    problem = support.problem("activate", spec(2, 3), dnn.Activation("power", gamma=2))
    assert "miopen" not in names(support, problem)
    assert "kernel" in right_runners(support, problem)


@pytest.mark.parametrize("activation", ["softplus", dnn.Activation("elu", 0.3)], ids=str)
def test_activations_compute_in_float16(support, activation):
    problem = support.problem("activate", spec(4, 256, dtype="float16"), activation)
    assert "kernel" in right_runners(support, problem)


def test_the_activation_cache_confuses_shapes(support):
    """MIOpen's key joins size / 4 and height without a separator: 11 and 11, or 111 and 1."""
    for shape in (1, 1, 11, 4), (1, 1, 1, 444):
        assert "miopen" in right_runners(support, support.problem("activate", spec(*shape), "tanh"))
