"""Each test is named after a fault of MIOpen, and checks that it does not reach our users."""

import numpy
import pytest

import dnnbackend as dnn
from tests.helpers import convolution
from tests.rocm.helpers import (
    TESTED_VERSION,
    batch_norm_passes,
    names,
    norm,
    pooling_passes,
    right_runners,
    solutions,
    spec,
)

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


@pytest.mark.parametrize("mode", ["abs", "relu6"])
def test_slopes_differ_at_a_kink(support, mode):
    x = support.device.to_device(numpy.array([0, 6], "float32"))
    assert "miopen" not in names(support, support.problem("activate_backward", x, x, x, mode))
    assert support.activate_backward(x, x, x, mode).numpy().tolist() == [0, 6 * (mode == "abs")]


def test_max_pooling_sums_gradients_in_float16(support):
    x, pooling = spec(1, 2, 9, 9, dtype="float16"), dnn.PoolingDescriptor("max", 5, 1)
    ran = right_runners(support, pooling_passes(support, x, pooling)[1])
    assert "kernel" in ran
    assert "miopen" not in ran


@pytest.mark.parametrize("filler", [numpy.nan, -numpy.inf])
@pytest.mark.parametrize("rank", [4, 5])
def test_a_window_without_a_finite_value_gets_index_0(support, filler, rank):
    """That is outside the window, but in the plane. The other windows' gradients are unharmed."""
    values = numpy.array([1, 2, 4, 3, filler, filler], "float32")
    x = support.device.to_device(values.reshape(*[1] * (rank - 1), 6))
    pooling = dnn.PoolingDescriptor("max", (*[1] * (rank - 3), 2))
    y, indices = support.pool_training(x, pooling)
    assert indices.numpy().ravel().tolist() == [1, 2, 0]
    dy = support.device.to_device(numpy.ones(y.shape, "float32"))
    dx = support.pool_backward(x, y, dy, pooling, reserve=indices)
    assert dx.numpy().ravel()[1:].tolist() == [1, 1, 0, 0, 0]
    with support.with_config(allow_deviations=False) as strict:
        assert strict.pool_training(x, pooling).reserve.numpy().ravel().tolist() == [1, 2, 4]


def test_lrn_backward_reads_past_a_few_channels(support):
    x = spec(2, 1, 7, 6)
    ran = right_runners(support, support.problem("lrn_backward", x, x, x, dnn.LrnDescriptor(3)))
    assert "kernel" in ran
    assert "miopen" not in ran


def test_lrn_sums_keep_the_rounding_of_earlier_windows(support):
    problem = support.problem("lrn", spec(2, 64, 4, 4), dnn.LrnDescriptor(3, alpha=3))
    ran = right_runners(support, problem)
    assert "kernel" in ran
    assert "miopen" not in ran


@pytest.mark.parametrize(
    ("shape", "dtype", "activation", "faulty"),
    [
        pytest.param((3, 2, 65, 65), "float32", None, 0, id="vectors in training"),
        pytest.param((3, 2, 33, 33), "float32", None, 1, id="vectors in backward"),
        pytest.param((3, 2, 9, 9), "float16", None, 1, id="vectors in float16"),
        pytest.param((3, 2, 28, 28), "float32", "relu", 1, id="fused sums"),
        pytest.param((770, 2, 25, 41), "float32", None, 0, id="stash"),
    ],
)
def test_batch_norm_is_wrong_for_some_planes(
    support, monkeypatch, shape, dtype, activation, faulty
):
    problem = batch_norm_passes(support, spec(*shape, dtype=dtype), norm(2), activation)[faulty]
    assert not {"miopen", "fusion_na"} & set(names(support, problem))
    if support.version == TESTED_VERSION:
        monkeypatch.setattr("dnnbackend.rocm.batch_norm.is_faulty", lambda problem: False)
        with support.with_config() as unguarded, pytest.raises(AssertionError, match="are wrong"):
            right_runners(unguarded, problem)


def test_batch_norm_recomputes_wrong_statistics_for_large_planes(support):
    x = spec(3, 2, 66, 66)
    assert "kernel" in right_runners(support, support.problem("batch_norm_backward", x, x, norm(2)))


def test_the_per_activation_backward_fusion_does_not_compile(support, capfd):
    _, problem = batch_norm_passes(support, spec(3, 2, 5), norm(2, 5), "relu")
    assert "kernel" in right_runners(support, problem)
    assert capfd.readouterr().err == ""
