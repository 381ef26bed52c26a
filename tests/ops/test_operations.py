"""What the public methods promise beyond their numbers, on every backend."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnbackend as dnn
from dnnbackend.conformance.bounds.model import sum_error
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check
from tests.helpers import get, put, randn, spec, unit_norm

PADDED = dnn.ConvolutionDescriptor(padding=1)


def test_results_follow_the_layout_of_x_or_dy(support):
    first, last = (put(support, 1, (2, 4, 5, 5), layout=layout) for layout in dnn.Layout)
    w = put(support, 1, (4, 4, 3, 3))
    results = [
        support.convolve(last, w, PADDED),
        support.convolve_backward_data(last, w, PADDED, first.shape),
        support.convolve_backward_filter(first, last, PADDED, w.shape),
        support.batch_norm_backward(first, last, unit_norm(support, (4,))).dx,
        support.pool(last[:, 1:], dnn.PoolingDescriptor("max", 2)),
        support.concatenate([last, first]),
        support.convolve(first, w, PADDED, out=last),
    ]
    assert {result.layout for result in results} == {"channels_last"}


@pytest.mark.parametrize(("size", "want"), [(4, [6, 7]), (5, [3, 9, 9])])
def test_same_padding_puts_the_odd_element_at_the_end(support, size, want):
    x, w = put(support, np.arange(size) + 1, (1, 1, size)), put(support, 1, (1, 1, 3))
    y = support.convolve(x, w, dnn.ConvolutionDescriptor("same", stride=2))
    assert_array_equal(get(y).ravel(), want)


def test_int8_fusion_rounds_once_to_even_and_saturates(support):
    x, w = (
        put(support, [1, 3, 5, -5, 127, -128], (1, 1, 1, 6), "int8"),
        put(support, 1, (1, 1, 1, 1), "int8"),
    )
    conv = dnn.ConvolutionDescriptor()
    y = support.fused_convolve(x, w, conv, conv_scale=0.5, side_input=x, side_scale=2)
    assert_array_equal(
        y.numpy().ravel(), np.array([2, 8, 12, -12, 127, -128], np.int8), strict=True
    )


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint8"])
def test_quantized_copies(support, dtype):
    limits, x = np.iinfo(dtype), put(support, [0.25, 0.75, 1.25, 1e20, -1e20, np.nan])
    stored = support.copy_to_host_quantized(x, dtype, 0.5)
    assert_array_equal(stored, np.array([0, 2, 2, limits.max, limits.min, 0], dtype), strict=True)
    assert_array_equal(
        get(support.copy_to_device_quantized(stored, 0.5, dtype="float64")), stored / 2
    )


def test_earlier_results_serve_as_out(support):
    x, norm = put(support, randn(3, 2, 4)), unit_norm(support, (2,))
    first = support.batch_norm_backward(x, x, norm)
    again = support.batch_norm_backward(x, x, norm, out=first)
    assert again == first
    assert again.dside is None


def test_frozen_statistics_are_constants(support):
    x, norm = put(support, randn(3, 2, 4)), unit_norm(support, (2,), epsilon=3.0)
    assert_allclose(get(support.batch_norm_backward(x, x, norm, frozen=True).dx), get(x) / 2, 1e-6)


class TestRnn:
    RNN = dnn.RnnDescriptor("lstm", 3, 4, num_layers=2, bidirectional=True, dropout=0.25)

    @pytest.fixture
    def arguments(self, support):
        return (
            put(support, randn(5, 3, 3)),
            put(support, randn(self.RNN.parameter_count) / 3),
            self.RNN,
        )

    def test_parameters_pack_and_unpack(self, arguments):
        flat = arguments[1].numpy()
        assert_array_equal(self.RNN.pack(self.RNN.unpack(flat)), flat, strict=True)
        assert_array_equal(self.RNN.unpack(arguments[1])[5].numpy(), self.RNN.unpack(flat)[5])

    def test_a_cloned_state_repeats_the_masks(self, support, arguments):
        def run(state, **options):
            return get(support.rnn_forward(*arguments, dropout_state=state, **options).y)

        state = support.dropout_state(7)
        first = run(state, training=True)
        clone, saved = state.clone(), pickle.dumps(state)
        run(state)  # inference draws nothing, and neither does a call that is refused
        with pytest.raises(dnn.InvalidArgumentError):
            run(state, training=True, lengths=[9, 9, 9])
        second = run(state, training=True)
        assert not np.allclose(first, second)
        assert_array_equal(
            [run(each, training=True) for each in (clone, pickle.loads(saved))], [second] * 2
        )

    def test_backward_can_be_planned_ahead_and_repeated(self, support, arguments):
        x, params, rnn = arguments
        forward = support.plan(
            support.problem("rnn_forward", x.spec, params.spec, rnn, training=True)
        )
        dy = put(support, randn(5, 3, 8))
        backward = support.plan(
            support.problem("rnn_backward", x.spec, params.spec, rnn, forward, dy.spec)
        )
        result = forward(x, params, lengths=[2, 5, 1], dropout_state=support.dropout_state(0))
        planned = backward(x, params, result.y, dy, reserve=result.reserve)
        for ours, again in zip(planned, support.rnn_backward(*arguments, result, dy), strict=True):
            assert get(ours).any()
            assert_allclose(get(ours), get(again), atol=1e-6)


def test_dropout_keeps_the_mean(reference):
    rnn = dnn.RnnDescriptor("relu", 1, 1, 2, bias=False, dropout=0.3)
    x, params, state = np.ones((1, 20000, 1)), np.ones(4), reference.dropout_state(0)
    y = get(reference.rnn_forward(x, params, rnn, training=True, dropout_state=state).y)
    assert_allclose(np.unique(y), [0, 1 / 0.7])
    assert y.mean() == pytest.approx(1, abs=0.02)


def test_ctc_with_long_labels_and_classes_that_cannot_occur(support, reference):
    logits = randn(700, 2, 5)
    logits[:, :, 4] = -np.inf
    labels = np.random.default_rng(0).integers(1, 4, (2, 300))
    labels[1, 7] = 4
    arguments = labels, [300, 290], [700, 650]
    loss, gradient = map(get, support.ctc_loss(put(support, logits), *arguments))
    want = reference.ctc_loss(logits.astype(float), *arguments)
    assert np.isposinf(loss[1])
    assert_allclose(loss, get(want.loss), rtol=1e-5)
    assert_allclose(gradient, get(want.gradient), atol=1e-4)


@pytest.mark.parametrize("kind", ["forward", "backward_data", "backward_filter"])
def test_the_gemm_runner_works_in_bounded_tiles(reference, kind):
    def problem(batch):
        x, w, y = spec(batch, 16, 90, 91), spec(8, 16, 5, 5), spec(batch, 8, 44, 89)
        conv = dnn.ConvolutionDescriptor(1, (2, 1))
        arguments = {"forward": (x, w, conv), "backward_data": (y, w, conv, x.shape)}
        method = f"convolve_{kind}".removesuffix("_forward")
        return reference.problem(method, *arguments.get(kind, (x, y, conv, w.shape)))

    serial = reference.with_config(deterministic=True)  # else threads may share the huge batch
    small, huge = serial.plan(problem(2)), serial.plan(problem(100_000))
    assert small.algorithm == huge.algorithm == "gemm"
    assert small.scratch_bytes == huge.scratch_bytes < 6 << 20
    inputs = [np.rint(randn(*each.shape)) for each in small.problem.inputs]
    assert_array_equal(
        get(small(*inputs)), get(reference.plan(small.problem, algorithm="direct")(*inputs))
    )


def test_none_in_out_allocates_that_result(support):
    x, norm, mean = put(support, 3, (2, 2)), unit_norm(support, (2,)), put(support, 0, (2,))
    result = support.batch_norm_training(x, norm, out=(None, mean, None))
    assert result.saved_mean is mean
    assert_allclose([get(mean), get(result.y)[0] + 3], 3, atol=1e-3)


def test_a_large_average_keeps_its_digits(support):
    """Adding these one by one in float32 is off by ten times the bound of a sum."""
    x, pooling = put(support, 0.1, (1, 1, 512, 512)), dnn.PoolingDescriptor("average", 512)
    assert_allclose(get(support.pool(x, pooling)), 0.1, rtol=sum_error(512**2, 1, x.dtype))


def test_ctc_needs_scratch_only_for_the_labels_that_it_gets(support):
    limited, logits = support.with_config(scratch_limit="1MiB"), put(support, randn(500, 8, 30))
    assert np.isfinite(get(limited.ctc_loss(logits, [1] * 8, [1] * 8, [500] * 8).loss)).all()
    if not support.device.is_host:
        with pytest.raises(dnn.OutOfMemoryError, match="scratch_limit"):
            limited.ctc_loss(logits, [1, 2] * 800, [200] * 8, [500] * 8)


def test_rnn_parameters_pack_by_pytorchs_names():
    named = {"weight_hh_l0": [[2]], "bias_hh_l0": [4], "weight_ih_l0": [[1]], "bias_ih_l0": [3]}
    assert dnn.RnnDescriptor("tanh", 1, 1).pack(named).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("mode", ["average", "average_inclusive"])
@pytest.mark.parametrize("layout", dnn.Layout)
def test_an_average_over_wide_windows(support, mode, layout):
    for shape, window in ((3, 24, 7, 7), 7), ((1, 3, 5, 9, 8), (3, 4, 5)):
        pooling = dnn.PoolingDescriptor(mode, window, stride=3, padding=2, ceil_mode=True)
        x = dnn.TensorSpec.packed(shape, "float32", layout)
        assert check(support, Case(support.problem("pool", x, pooling)))
