"""Worked answers for softmax, cross-entropy, the norms and reductions, on every backend."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import dnnbackend as dnn
from tests.helpers import get, put, spec

LOG2 = math.log(2)
ROOT = math.sqrt(1.5)  # -1, 0, 1 normalise to -ROOT, 0, ROOT


@pytest.fixture(params=[None, "decomposed"], ids=["chosen", "decomposed"])
def how(request):
    """Keywords for the backend's own choice, and for the lowering that any backend may get."""
    return {"algorithm": request.param}


def assert_close(tensor, want, rtol=1e-5):
    assert tensor.shape == np.shape(want)
    assert_allclose(get(tensor), want, rtol=rtol, atol=1e-6)


class TestSoftmax:
    def test_it_is_along_one_axis(self, support, how):
        x = put(support, np.log([[1, 3], [1, 1]]))
        assert_close(support.softmax(x, **how), [[0.25, 0.75], [0.5, 0.5]])
        assert_close(support.softmax(x, -2, **how), [[0.5, 0.75], [0.5, 0.25]])

    @pytest.mark.parametrize("dtype", ["float16", "float32"])
    def test_it_is_stable_for_any_finite_input(self, support, how, dtype):
        most = float(ml_dtypes.finfo(dtype).max)
        x = put(support, [[most, most], [-most, -most], [most, -most], [0, -1000]], dtype=dtype)
        assert_close(support.softmax(x, **how), [[0.5, 0.5], [0.5, 0.5], [1, 0], [1, 0]])
        logs = [[-LOG2, -LOG2], [-LOG2, -LOG2], [0, -inf], [0, -1000]]
        assert_close(support.softmax(x, log=True, **how), logs, rtol=1e-3)

    def test_only_a_row_that_is_all_minus_infinity_gives_nan(self, support, how):
        x = put(support, [[-inf, -inf], [-inf, 5]])
        assert_close(support.softmax(x, **how), [[nan, nan], [0, 1]])
        assert_close(support.softmax(x, log=True, **how), [[nan, nan], [-inf, 0]])

    def test_its_gradients(self, support, how):
        y, dy = np.array([[0.25, 0.75]]), put(support, [[4, 0]])
        assert_close(support.softmax_backward(put(support, y), dy, **how), [[0.75, -0.75]])
        logs = put(support, np.log(y))
        assert_close(support.softmax_backward(logs, dy, log=True, **how), [[3, -3]])


@pytest.mark.parametrize("label_dtype", ["int32", "int64"])
class TestCrossEntropy:
    @pytest.fixture
    def labels(self, support, label_dtype):
        return lambda *values: support.device.to_device(np.array(values, label_dtype))

    def test_the_loss_is_unreduced_and_the_classes_are_axis_1(self, support, how, labels):
        logits = put(support, np.log([[[1, 1], [3, 1]]]))
        loss, gradient = support.cross_entropy(logits, labels([0, 1]), **how)
        assert_close(loss, [[2 * LOG2, LOG2]])
        assert_close(gradient, [[[-0.75, 0.5], [0.75, -0.5]]])

    def test_smoothing_spreads_over_all_classes(self, support, how, labels):
        logits = put(support, np.log([[1, 1, 2]]))
        loss, gradient = support.cross_entropy(logits, labels(2), smoothing=0.3, **how)
        assert_close(loss, [1.2 * LOG2])
        assert_close(gradient, [[0.15, 0.15, -0.3]])

    def test_an_ignored_label_gives_zeros_whatever_its_logits(self, support, how, labels):
        logits = put(support, [[nan, 1], [-inf, -inf], [-inf, 2]])
        loss, gradient = support.cross_entropy(logits, labels(-100, -100, 1), **how)
        assert_close(loss, [0, 0, 0])
        assert_close(gradient, np.zeros((3, 2)))

    def test_a_label_out_of_range_spoils_only_its_own_row(self, support, how, labels, label_dtype):
        most = np.iinfo(label_dtype).max
        given = labels(-1, 2, most - 1, -most - 1, most, 1)
        loss, gradient = support.cross_entropy(put(support, 0, (6, 2)), given, ignore=most, **how)
        assert_close(loss, [nan, nan, nan, nan, 0, LOG2])
        assert_close(gradient, [*[[nan, nan]] * 4, [0, 0], [0.5, -0.5]])

    def test_a_float16_gradient_is_weighted_before_it_is_rounded(self, support, how, labels):
        logits, dloss = put(support, [[0, -20]], dtype="float16"), put(support, [2**20])
        assert support.cross_entropy(logits, labels(0), **how).loss.dtype == "float32"
        gradient = support.cross_entropy_backward(logits, labels(0), dloss, **how)
        assert_close(gradient[0, 1], 2**20 * math.exp(-20), rtol=1e-3)

    def test_a_graph_reads_the_labels_at_each_replay(self, support, how, labels):
        logits, given = put(support, np.log([[1, 3]])), labels(0)
        result = support.cross_entropy(logits, given, **how)
        with support.device.capture() as graph:
            support.cross_entropy(logits, given, out=result, **how)
        support.transform(labels(1), out=given)
        graph.replay()
        assert_close(result.loss, [math.log(4 / 3)])


class TestLayerNorm:
    def test_it_is_over_the_axes_from_axis_on(self, support, how):
        x = put(support, [[[1, 3], [5, 7]]])
        assert_close(support.layer_norm(x, epsilon=0, **how), [[[-1, 1], [-1, 1]]])
        y, mean, inv_std = support.layer_norm_training(x, axis=1, epsilon=4, **how)
        assert_close(y, np.array([[[-3, -1], [1, 3]]]) / 3)
        assert_close(mean, [4])
        assert_close(inv_std, [1 / 3])

    def test_the_variance_keeps_its_digits_under_a_large_mean(self, support, how):
        x = put(support, 2**14 + np.tile([-1, 1], (1, 32)))
        assert_close(support.layer_norm_training(x, epsilon=0, **how).saved_inv_std, [1], 1e-2)

    def test_rms_keeps_the_mean(self, support, how):
        x, scale = put(support, [[1, 7]]), put(support, [5, 10])
        y, mean, inv_std = support.layer_norm_training(x, scale, epsilon=0, rms=True, **how)
        assert_close(y, [[1, 14]])
        assert mean is None
        assert_close(inv_std, [0.2])

    def test_float16_data_takes_float32_parameters(self, support, how):
        x = put(support, [[-60000, 60000]], dtype="float16")
        scale, offset = put(support, [1e5, 1e5]), put(support, [1e5 + 64, -1e5 + 128])
        y = support.layer_norm(x, scale, offset, **how)
        assert y.dtype == "float16"
        assert_close(y, [[64, 128]], rtol=2e-3)
        _, dscale, doffset = support.layer_norm_backward(x, x, scale, offset, **how)
        assert (dscale.dtype, doffset.dtype) == ("float32", "float32")
        assert_close(dscale, [60000, 60000])

    @pytest.mark.parametrize("saves", [False, True])
    def test_its_gradients(self, support, how, saves):
        x, dy, scale = put(support, [[-1, 0, 1]]), put(support, [[0, 3, 0]]), put(support, 2, (3,))
        saved = support.layer_norm_training(x, epsilon=0, **how)[1:] if saves else ()
        found = support.layer_norm_backward(x, dy, scale, scale, *saved, epsilon=0, **how)
        assert_close(found.dx, ROOT * np.array([[-2, 4, -2]]))
        assert_close(found.dscale, [0, 0, 0])
        assert_close(found.doffset, [0, 3, 0])
        assert support.layer_norm_backward(x, dy, **how)[1:] == (None, None)


class TestGroupNorm:
    def test_a_group_is_a_run_of_channels(self, support, how):
        x = put(support, [[1, 3, 30, 10]])
        scale, offset = put(support, [1, 2, 3, 4]), put(support, 2, (4,))
        y = support.group_norm(x, 2, scale, offset, epsilon=0, activation="relu", **how)
        assert_close(y, [[1, 4, 5, 0]])

    def test_a_group_for_each_channel_is_instance_norm(self, support, how):
        x = put(support, [[[1, 2, 3], [20, 10, 0]]], layout="channels_last")
        y, mean, inv_std = support.group_norm_training(x, 2, epsilon=0, **how)
        assert y.layout == "channels_last"
        assert_close(y, ROOT * np.array([[[-1, 0, 1], [1, 0, -1]]]))
        assert_close(mean, [[2, 10]])
        assert_close(inv_std, [[ROOT, ROOT / 10]])

    def test_its_gradient_passes_through_the_activation(self, support, how):
        x, one = put(support, [[[-1, 0, 1]]]), put(support, [1])
        dy, settings = put(support, [[[100, 3, 0]]]), {"epsilon": 0, "activation": "relu"}
        dx, _, doffset = support.group_norm_backward(x, dy, 1, one, one, **settings, **how)
        assert_close(dx, ROOT * np.array([[[-1, 2, -1]]]))
        assert_close(doffset, [3])


class TestReduce:
    def test_each_operation_and_choice_of_axes(self, support, how):
        x = put(support, np.arange(12), (2, 3, 2))
        assert_close(support.reduce("sum", x, **how), 66)
        assert_close(support.reduce("mean", x, (0, -1), **how), [3.5, 5.5, 7.5])
        assert_close(support.reduce("max", x, 1, keepdims=True, **how), [[[4, 5]], [[10, 11]]])
        assert_close(support.reduce("min", x, [2, 1], **how), [0, 6])
        assert_close(support.reduce("sum", x, (), **how), get(x))

    def test_float16_is_summed_in_float32(self, support, how):
        x = put(support, [[2048, 1, 1, -2048], [60000] * 4], dtype="float16")
        assert_close(support.reduce("mean", x, 1, **how), [0.5, 60000])

    @pytest.mark.parametrize(("operation", "sign"), [("max", 1), ("min", -1)])
    def test_ties_share_the_gradient_and_nan_propagates(self, support, how, operation, sign):
        most = float(np.finfo("float32").max)
        rows = [
            [3, 1, 3],
            [0.0, -0.0, -1],
            [inf, most, inf],
            [-inf] * 3,
            [1e-37, 0, 0],
            [1, nan, 2],
        ]
        x = put(support, sign * np.array(rows))
        y = support.reduce(operation, x, 1, **how)
        assert_array_equal(y.numpy(), sign * np.float32([3, 0, inf, -inf, 1e-37, nan]))
        dx = support.reduce_backward(operation, x, y, put(support, 6, (6,)), 1, **how)
        assert_close(dx, [[3, 0, 3], [3, 3, 0], [3, 0, 3], [2, 2, 2], [6, 0, 0], [nan] * 3])

    def test_over_nothing_the_sum_is_zero_and_the_mean_is_nan(self, support):
        x = put(support, 0, (2, 0))
        assert_close(support.reduce("sum", x, 1), [0, 0])
        assert_close(support.reduce("mean", x, 1), [nan, nan])
        assert support.reduce("max", x, 0).shape == (0,)


def test_results_follow_the_layout_of_x_or_dy(support):
    first, last = (spec(2, 4, 3, layout=layout) for layout in dnn.Layout)
    labels = spec(2, 3, dtype="int32")
    results = [
        support.problem("softmax", last).y,
        support.problem("softmax_backward", first, last).dx,
        support.problem("cross_entropy", last, labels).gradient,
        support.problem("group_norm", last, 2).y,
        support.problem("group_norm_backward", first, last, 2).dx,
        support.problem("reduce", "sum", last, 0, keepdims=True).y,
    ]
    assert {result.layout for result in results} == {"channels_last"}
    assert support.problem("layer_norm_backward", last, last).dx == first


def test_an_empty_batch_has_zero_parameter_gradients(support):
    x, scale = put(support, 0, (0, 2)), put(support, [1, 1])
    for found in (
        support.layer_norm_backward(x, x, scale, scale),
        support.group_norm_backward(x, x, 2, scale, scale),
    ):
        assert found.dx.shape == (0, 2)
        assert_close(found.dscale, [0, 0])
        assert_close(found.doffset, [0, 0])
