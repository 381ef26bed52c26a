"""Small inputs that broke other DNN libraries, with their right answers, on every backend."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnbackend as dnn
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check
from tests.helpers import get, put, randn, spec, unit_norm

PLAIN, PADDED = dnn.ConvolutionDescriptor(), dnn.ConvolutionDescriptor(padding=1)
NAN, INF = np.nan, np.inf


@pytest.fixture
def strict(support):
    """For rows that a declared deviation may get wrong by default."""
    return support.with_config(allow_deviations=False)


# Convolution


@pytest.mark.parametrize(
    ("conv", "w_shape", "dy_shape", "step"),
    [
        (dnn.ConvolutionDescriptor(stride=2), (1, 1, 1, 1), (1, 1, 2, 2), 2),
        (dnn.ConvolutionDescriptor(dilation=3), (1, 1, 2, 2), (1, 1, 1, 1), 3),
    ],
)
def test_backward_data_writes_what_no_window_covers(support, conv, w_shape, dy_shape, step):
    dx, want = put(support, NAN, (1, 1, 4, 4)), np.zeros((1, 1, 4, 4))
    dy, w = put(support, 1, dy_shape), put(support, 2, w_shape)
    support.convolve_backward_data(dy, w, conv, dx.shape, out=dx)
    want[..., ::step, ::step] = 2
    assert_array_equal(get(dx), want)


@pytest.mark.parametrize(("size", "window", "conv"), [(100, 3, PADDED), (7, 1, PLAIN)])
def test_one_channel_looks_the_same_in_both_layouts(support, reference, size, window, conv):
    x, w = np.rint(3 * randn(1, 1, size, size)), np.rint(3 * randn(64, 1, window, window))
    last = [put(support, array, layout="channels_last") for array in (x, w)]
    want = get(reference.convolve(x, w, conv, algorithm="direct"))
    assert_allclose(get(support.convolve(*last, conv)), want, atol=1e-3)
    y = support.device.empty(want.shape, layout="channels_last")
    assert_allclose(get(support.convolve(*last, conv, out=y)), want, atol=1e-3)


def test_an_empty_batch(support):
    x, w = put(support, 0, (0, 3, 3, 3)), put(support, 1, (3, 3, 3, 3))
    y = support.convolve(x, w, PLAIN)
    assert y.numpy().shape == (0, 3, 1, 1)
    assert_array_equal(get(support.convolve_backward_filter(x, y, PLAIN, w.shape, out=w)), 0)


def test_a_result_scale_is_never_dropped(support, reference):
    x, w = put(support, 1, (1, 1, 2, 2)), put(support, 1, (1, 1, 1, 1))
    assert_allclose(get(support.fused_convolve(x, w, PLAIN, conv_scale=0.01)), 0.01, rtol=1e-6)
    x, w, same = randn(8, 32, 16, 16), randn(32, 32, 3, 3), dnn.ConvolutionDescriptor("same")
    last = [put(support, array, layout="channels_last") for array in (x, w)]
    y = support.fused_convolve(*last, same, conv_scale=0.01)
    assert_allclose(get(y), 0.01 * get(reference.convolve(x, w, same)), atol=1e-5)


@pytest.mark.parametrize("layout", list(dnn.Layout))
def test_float32_is_not_tf32(support, layout):
    x = put(support, 1024.5, (1, 64, 8, 8), layout=layout)
    y = support.convolve(x, put(support, np.eye(64), (64, 64, 1, 1)), PLAIN)
    assert_array_equal(get(y), 1024.5)


@pytest.mark.parametrize(
    ("x", "w"),
    [((1, 256, 19, 146, 258), (256, 256, 3, 3, 3)), ((5, 24, 4903, 5078), (24, 24, 3, 3))],
)
def test_counts_past_32_bits_are_not_truncated(support, x, w):
    x, w = spec(*x, dtype="float16"), spec(*w, dtype="float16")
    problem = support.problem("convolve", x, w, PADDED)
    assert problem.flops == 2 * x.size * math.prod(w.shape[1:])
    plan = support.plan(problem)
    if x.size >= 2**31 and not support.device.is_host:
        assert plan.algorithm == "batch_slices"
        assert sum(step.problem.x.shape[0] for step in plan.steps) == 5
        assert all(step.problem.x.size == 2_987_692_080 // 5 for step in plan.steps)
    if support.name == "rocm":  # its im2col would need 4,331,667,456 elements
        assert not any("gemm" in each.algorithm for each in (plan, *plan.steps))


def test_accumulating_on_the_first_call_too(support, tmp_path):
    support = support.with_config(algorithm_mode="find", tuning_dir=tmp_path)
    x, dy, dw = (
        put(support, v, s) for v, s in [(1, (1, 1, 3, 3)), (2, (1, 1, 2, 2)), (7, (1, 1, 2, 2))]
    )
    for total in 15, 23:
        support.convolve_backward_filter(x, dy, PLAIN, dw.shape, accumulate=True, out=dw)
        assert_allclose(get(dw), total, rtol=1e-6)


def test_nothing_is_written_outside_outputs_and_scratch(support):
    x, w = spec(3, 12, 9, 7, dtype="float16"), spec(12, 4, 3, 3, dtype="float16")
    conv = dnn.ConvolutionDescriptor(padding=1, groups=3)
    assert check(support, Case(support.problem("convolve_backward_filter", x, x, conv, w.shape)))


# Fused convolution


@pytest.mark.parametrize("layout", list(dnn.Layout))
def test_fusion_with_mixed_layouts(support, layout):
    x = put(support, np.rint(randn(2, 256, 7, 7)), dtype="float16", layout=layout)
    w = put(support, np.rint(randn(256, 256, 3, 3) / 2), dtype="float16", layout="channels_last")
    bias = put(support, np.arange(256), dtype="float16")
    unfused = support.activate(support.bias_add(support.convolve(x, w, PADDED), bias), "relu")
    fused = support.fused_convolve(x, w, PADDED, bias=bias, activation="relu")
    assert get(unfused).max() > 256
    assert_array_equal(get(fused), get(unfused))


@pytest.mark.parametrize("with_bias", [False, True])
def test_fused_relu_keeps_nan(support, with_bias):
    x, w = put(support, NAN, (1, 1, 1, 1)), put(support, 1, (1, 1, 1, 1))
    bias = put(support, [0]) if with_bias else None
    assert np.isnan(get(support.fused_convolve(x, w, PLAIN, bias=bias, activation="relu"))).all()


# Batch norm


@pytest.mark.parametrize(("shape", "each"), [((64, 512, 1, 1), (512, 1, 1)), ((64, 1, 1, 1), (1,))])
def test_a_channel_without_variance(support, shape, each):
    norm = unit_norm(support, each)
    y, _, inv_std = support.batch_norm_training(put(support, 100.1, shape), norm, factor=1)
    assert_allclose(get(y), 0, atol=0.01)
    assert (get(norm.variance) >= 0).all()
    assert_allclose(get(inv_std), 1e-5**-0.5, rtol=1e-3)


def test_a_large_mean_does_not_cancel_the_variance(support):
    x = put(support, np.arange(10000, 10004), (4, 1, 1, 1))
    y, mean, inv_std = support.batch_norm_training(x, unit_norm(support, (1,)))
    assert_allclose(get(y).ravel(), [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-3)
    assert_allclose([get(mean), get(inv_std) ** -2], [[10001.5], [1.25001]], rtol=1e-5)


def test_a_large_mean_in_bfloat16(support):
    x = put(support, 5 + 0.1 * randn(2, 64, 32, 32), dtype="bfloat16")
    y = get(support.batch_norm_training(x, unit_norm(support, (64,))).y)
    mean, variance = (f(get(x), (0, 2, 3), keepdims=True) for f in (np.mean, np.var))
    assert_allclose(y, (get(x) - mean) / np.sqrt(variance + 1e-5), rtol=2**-7, atol=1e-4)


def test_one_value_in_each_channel(support):
    x, norm = (
        put(support, [1, 2, 3], (1, 3, 1, 1), layout="channels_last"),
        unit_norm(support, (3,)),
    )
    assert_allclose(get(support.batch_norm_training(x, norm, factor=0.01).y), 0, atol=1e-4)
    assert_allclose(get(norm.variance), 0.99, rtol=1e-6)


def test_the_running_variance_is_unbiased_and_the_saved_one_a_root(support):
    norm = unit_norm(support, (1,))
    result = support.batch_norm_training(put(support, [1, 2, 3, 4], (4, 1, 1, 1)), norm)
    got = [get(each).item() for each in (norm.mean, norm.variance, result.saved_inv_std)]
    assert_allclose(got, [0.25, 1.06667, 0.894424], rtol=1e-5)


def test_an_empty_batch_leaves_the_running_statistics(support):
    norm = unit_norm(support, (5,))
    y, mean, inv_std = support.batch_norm_training(put(support, 0, (0, 5, 9)), norm)
    assert y.shape == (0, 5, 9)
    assert_array_equal([get(t) for t in (norm.mean, mean, inv_std)], 0)
    assert_array_equal(get(norm.variance), 1)


def test_inference_on_a_batch_past_65535(support):
    x = randn(65536, 1, 1, 1)
    y = support.batch_norm_inference(put(support, x), unit_norm(support, (1,)))
    assert_allclose(get(y), x / math.sqrt(1 + 1e-5), rtol=1e-6)


def test_backward_keeps_channels_apart_when_the_image_is_odd(support):
    x, dy, norm = (
        randn(64, 3, 227, 227),
        put(support, randn(64, 3, 227, 227, seed=1)),
        unit_norm(support, (3,)),
    )
    before = support.batch_norm_backward(put(support, x), dy, norm).dx.numpy()
    x[:, 1] = 100 * x[:, 1] ** 3
    after = support.batch_norm_backward(put(support, x), dy, norm).dx.numpy()
    assert_allclose(after[:, ::2], before[:, ::2], atol=1e-6)
    assert not np.allclose(after[:, 1], before[:, 1])


def test_a_tiny_epsilon_is_not_clamped(support):
    x, norm = put(support, [0.001, -0.001], (2, 1, 1, 1)), unit_norm(support, (1,), 1e-8)
    assert_allclose(get(support.batch_norm_training(x, norm).y).ravel(), [0.99504, -0.99504], 1e-5)


# Pooling


def test_ceil_mode_adds_no_window_outside_the_input(support):
    x = randn(1, 1, 6, 7)
    y = support.pool(put(support, x), dnn.PoolingDescriptor("max", 1, 2, ceil_mode=True))
    assert_array_equal(y.numpy(), x[..., ::2, ::2])


@pytest.mark.parametrize(
    ("window", "want", "dx"),
    [([NAN, NAN], NAN, [1, 0]), ([-INF, -INF], -INF, [1, 0]), ([1, NAN], NAN, [0, 1])],
)
def test_a_window_without_a_finite_maximum(support, strict, window, want, dx):
    pooling, x = dnn.PoolingDescriptor("max", (1, 2)), put(support, window, (1, 1, 1, 2))
    dy = put(support, 1, (1, 1, 1, 1))
    declared = "non_finite" in support.plan(support.problem("pool", x, pooling)).traits
    for each in [strict] if declared else [strict, support]:
        y = each.pool(x, pooling)
        assert_array_equal(get(y), want)
        assert_array_equal(get(each.pool_backward(x, y, dy, pooling)).ravel(), dx)
    # Even a deviating kernel must keep the gradient inside the window.
    assert get(support.pool_backward(x, support.pool(x, pooling), dy, pooling)).sum() in (0, 1)


@pytest.mark.parametrize("with_reserve", [False, True])
def test_the_first_of_tied_maxima_takes_the_gradient(support, with_reserve):
    x, pooling = put(support, [0.6, 0.6, 0.3], (1, 1, 1, 3)), dnn.PoolingDescriptor("max", (1, 3))
    y, reserve = support.pool_training(x, pooling)
    dy = put(support, 1, y.shape)
    dx = support.pool_backward(x, y, dy, pooling, reserve=reserve if with_reserve else None)
    assert_array_equal(get(dx).ravel(), [1, 0, 0])


def test_an_index_past_255(support):
    x, pooling = put(support, np.arange(289), (1, 1, 17, 17)), dnn.PoolingDescriptor("max", 17)
    dx = support.pool_backward(x, support.pool(x, pooling), put(support, 1, (1, 1, 1, 1)), pooling)
    assert_array_equal(get(dx).ravel(), np.arange(289) == 288)


# LRN


@pytest.mark.parametrize(
    ("lrn", "want"),
    [
        (dnn.LrnDescriptor(3, alpha=3, beta=1), [1 / 6, 2 / 15, 3 / 14]),
        (dnn.LrnDescriptor.from_radius(1, alpha=3, beta=1), [1 / 16, 2 / 43, 3 / 40]),
        (dnn.LrnDescriptor(2, alpha=2, beta=1), [1 / 6, 1 / 7, 3 / 10]),
    ],
    ids=["over channels", "from a radius", "even window"],
)
def test_lrn(support, lrn, want):
    assert_allclose(
        get(support.lrn(put(support, [1, 2, 3], (1, 3, 1, 1)), lrn)).ravel(), want, 1e-5
    )


# RNN


@pytest.mark.parametrize("lengths", [[2, 0], [0, 0]])
def test_a_sequence_of_length_zero(support, lengths):
    rnn = dnn.RnnDescriptor("lstm", 3, 4)
    params, x, h0 = put(support, randn(rnn.parameter_count)), randn(2, 2, 3), randn(1, 2, 4)

    def run(samples):
        inputs, state = put(support, x[:, samples]), put(support, h0[:, samples])
        forward = support.rnn_forward(
            inputs, params, rnn, h0=state, lengths=lengths[samples], training=True
        )
        dy, dh = put(support, 1, forward.y.shape), put(support, 3, state.shape)
        return forward, support.rnn_backward(inputs, params, rnn, forward, dy, h0=state, dh=dh)

    (forward, gradients), alone = run(slice(2)), run(slice(1))[1]
    assert_array_equal([get(forward.y)[:, 1, :3], get(gradients.dx)[:, 1]], 0)
    assert_array_equal(get(forward.h)[:, 1], h0[:, 1])
    assert_array_equal(get(gradients.dh0)[:, 1], 3)
    assert_allclose(get(gradients.dparams), get(alone.dparams), atol=1e-5)
    assert get(gradients.dparams).any() == any(lengths)


def test_the_gru_resets_after_the_recurrent_product(support):
    rnn, zeros, last = dnn.RnnDescriptor("gru", 1, 1), np.zeros(3), np.array([0.0, 0, 1])
    params = put(support, rnn.pack([zeros[:, None], last[:, None], zeros, last]))
    y = support.rnn_forward(
        put(support, 0, (1, 1, 1)), params, rnn, h0=put(support, 1, (1, 1, 1))
    ).y
    assert_allclose(get(y), 0.88080, atol=1e-5)


def test_an_lstm_bias_reaches_every_row_of_a_long_batch(support, reference):
    rnn = dnn.RnnDescriptor("lstm", 1, 1)
    x, params = randn(257, 1, 1), randn(rnn.parameter_count)
    y = support.rnn_forward(put(support, x.repeat(256, 1)), put(support, params), rnn).y
    assert_allclose(get(y), get(reference.rnn_forward(x, params, rnn).y).repeat(256, 1), atol=1e-5)


def test_dropout_draws_a_new_mask_at_every_step(support):
    rnn, state = dnn.RnnDescriptor("gru", 4, 16, 2, dropout=0.5), support.dropout_state(1)
    x, params, outputs = (
        put(support, randn(3, 2, 4)),
        put(support, randn(rnn.parameter_count) / 4),
        set(),
    )
    for _ in range(3):
        forward = support.rnn_forward(x, params, rnn, training=True, dropout_state=state)
        gradients = support.rnn_backward(x, params, rnn, forward, put(support, 1, forward.y.shape))
        parts = zip(rnn.parameters, rnn.unpack(get(gradients.dparams)), strict=True)
        assert all(gradient.any() for part, gradient in parts if part.name == "w_ih")
        outputs.add(forward.y.numpy().tobytes())
    assert len(outputs) == 3


@pytest.mark.parametrize("batch", [582, 583])
def test_rnn_sizes_past_32_bits_are_right_or_refused(support, batch):
    rnn = dnn.RnnDescriptor("lstm", 128, 128, 4, bidirectional=True)

    def reserve_bytes(batch):
        x, params = spec(600, batch, 128), spec(rnn.parameter_count)
        return support.plan(
            support.problem("rnn_forward", x, params, rnn, training=True)
        ).reserve_bytes

    try:
        outcome = reserve_bytes(batch)
    except dnn.UnsupportedError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert "32" in outcome.partition("\n")[2]
    else:
        assert outcome == pytest.approx(reserve_bytes(64) * batch / 64, rel=0.05)


# CTC


def ctc(support, steps, label):
    logits = put(support, 0, (steps, 1, 3))
    return [get(each) for each in support.ctc_loss(logits, label, [len(label)], [steps])]


def test_an_empty_label(support):
    loss, gradient = ctc(support, 2, [])
    assert_allclose(loss, 2.19722, rtol=1e-5)
    assert_allclose(gradient[:, 0], [[-2 / 3, 1 / 3, 1 / 3]] * 2, rtol=1e-5)


def test_the_gradient_is_that_of_the_logits(support):
    loss, gradient = ctc(support, 3, [1])
    assert_allclose(loss, 1.50408, rtol=1e-5)
    assert_allclose(gradient[0, 0], [-1 / 6, -1 / 6, 1 / 3], rtol=1e-5)


@pytest.mark.parametrize("label", [3, -1, 0])
def test_a_label_out_of_range_is_an_error(support, label):
    with pytest.raises(dnn.InvalidArgumentError, match=f"labels of sample 0 hold {label}"):
        ctc(support, 3, [label])


def test_labels_and_lengths_are_host_integers(support):
    logits, labels = put(support, 0, (3, 1, 3)), np.array([1])
    loss = support.ctc_loss(logits, labels, [1], [3]).loss
    labels[0] = 99  # the call has taken its own copy
    assert_allclose(get(loss), 1.50408, rtol=1e-5)
    with pytest.raises(dnn.InvalidArgumentError, match=r"labels must be .*host integers"):
        support.ctc_loss(logits, put(support, [1]), [1], [3])


@pytest.mark.parametrize("zero_infeasible", [False, True])
def test_an_infeasible_sample_leaves_the_others_alone(support, zero_infeasible):
    logits, out = (
        put(support, 0, (4, 2, 3)),
        (put(support, NAN, (2,)), put(support, NAN, (4, 2, 3))),
    )
    support.ctc_loss(
        logits, [[1, 1], [1, 0]], [2, 1], [2, 3], zero_infeasible=zero_infeasible, out=out
    )
    assert_allclose(get(out[0]), [0 if zero_infeasible else INF, 1.50408], rtol=1e-5)
    assert_array_equal(get(out[1])[:, 0], 0)
    assert_array_equal(get(out[1])[3], 0)


@pytest.mark.parametrize("layout", dnn.Layout)
@pytest.mark.parametrize("channels", [4, 128])
@pytest.mark.parametrize("size", [3e19, 1e30])
def test_batch_norm_of_values_whose_squares_overflow(support, layout, channels, size):
    signs = np.resize([1, -1], (2, channels, 2, 2))
    x, norm = put(support, signs * size, layout=layout), unit_norm(support, (channels,))
    with support.with_config(allow_deviations=False) as strict:
        result = strict.batch_norm_training(x, dnn.BatchNorm(norm.scale, norm.offset))
        dscale = strict.batch_norm_backward(x, put(support, signs, layout=layout), norm).dscale
    assert_allclose(get(result.y), signs, rtol=1e-5)
    assert_allclose(get(result.saved_inv_std), 1 / size, rtol=1e-5)
    assert_allclose(get(dscale), 8, rtol=1e-5)
