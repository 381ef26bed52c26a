"""Beyond a stated limit there is our own error at once, and never a raw one or a long wait."""

import functools

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend import ConvolutionDescriptor as Conv
from tests.concurrency.lines import trace
from tests.helpers import get, in_child, put, spec

LSTM, FAR = dnn.RnnDescriptor("lstm", 3, 4), 10**9
NESTED = functools.reduce(lambda inner, _: [inner], range(5000), [])

CALLS = {
    "num_layers must be at most 16,384": lambda s, x: dnn.RnnDescriptor("lstm", 3, 4, 10**6),
    "x .* at most 2,147,483,647 steps": lambda s, x: s.rnn_forward(
        s.device.empty((2**31, 0, 3)), put(s, 1, (144,)), LSTM
    ),
    "logits .* 268,435,456 samples": lambda s, x: s.problem("ctc_loss", spec(1, 2**40, 2)),
    "labels has more than": lambda s, x: s.ctc_loss(x[0], range(2**31 - 1), [1], [1]),
    r"\(0, 2147483648, 2147483648\).* too large": lambda s, x: s.device.empty((0, 2**31, 2**31)),
    r"\(0, 2, 2199023255556, .* too large": lambda s, x: s.pad(x[:0], 2**40),
    r"\(1099511627776, .* too large": lambda s, x: x[0, 0, :1, :1].broadcast_to((2**40, 2**40)),
    r"\(0, 1180591620717411303424\).* too large": lambda s, x: x[:0].reshape((0, 2**70)),
    "shape has more than 64 entries": lambda s, x: s.device.empty(range(10**30)),
    "x_shape has more than 64": lambda s, x: s.convolve_backward_data(x, x, Conv(), range(10**12)),
    "stride has more than 64 entries": lambda s, x: Conv(stride=range(1, 10**12)),
    "groups is far too large": lambda s, x: Conv(groups=10**5000),
    "each entry of shape is far too large": lambda s, x: s.device.empty((10**5000,)),
    r"padding must be an integer, not \[\[\[\[\.\.\.": lambda s, x: Conv([[NESTED, 1]]),
    "dtype must be one of": lambda s, x: s.device.empty((1,), NESTED),
}


@pytest.mark.parametrize("message", CALLS)
def test_an_argument_beyond_its_limit(support, message):
    with pytest.raises(dnn.InvalidArgumentError, match=message):
        CALLS[message](support, put(support, 1, (1, 2, 4, 4)))


def test_large_arguments_within_the_limits(support):
    assert dnn.RnnDescriptor("lstm", 3, 4, 2**14).parameter_count == 160 * 2**14 - 16
    assert support.device.empty((0, 2**29, 2**29)).numpy().size == 0
    assert support.dropout_state(2**300 + 5).advance() == support.dropout_state(5).advance()


def test_a_gradient_with_a_huge_padding_is_right_or_out_of_memory(reference):
    dy, w, conv = np.ones((1, 2, 4, 4)), np.ones((2, 2, 3, 3)), Conv(padding=FAR, dilation=FAR)
    with pytest.raises(dnn.OutOfMemoryError):
        reference.convolve_backward_data(dy, w, conv, dy.shape, algorithm="direct")
    assert (get(reference.convolve_backward_data(dy, w, conv, dy.shape)) == 2).all()


@pytest.mark.parametrize(("axes", "window"), [(1, 10**7), (2, 10**4), (3, 10**3)])
def test_the_reference_refuses_a_window_that_is_nearly_all_padding(reference, axes, window):
    x, pooling = np.ones((1, 1, *[4] * axes)), dnn.PoolingDescriptor("max", window, padding="same")
    with pytest.raises(dnn.UnsupportedError, match="exceed x by at most 2,097,152"):
        reference.pool(x, pooling)


def test_a_huge_broadcast_batch_is_not_planned_slice_by_slice(reference):
    x = np.broadcast_to(np.ones(1, np.float32), (2**55, 1, 1))
    names = [runner.name for runner in reference.runners(reference.problem("activate", x, "relu"))]
    assert "batch_slices" not in names


def test_a_capture_costs_the_same_for_each_result_however_many_were_freed(reference):
    x = put(reference, 1, (2, 3))
    reference.activate(x, "relu")

    def lines_run(count):
        lines = []
        with reference.device.capture():
            results = [reference.activate(x, "relu") for _ in range(count)]
            results.clear()
            trace(lambda: reference.activate(x, "relu"), lines.append)
        return len(lines)

    assert lines_run(300) == lines_run(3)


@pytest.mark.parametrize("reader", ["log", "configuration", "export"])
def test_a_reader_gives_only_results_or_our_errors(reader, request, tmp_path):
    examples = 3 * request.config.getoption("examples")
    assert int(in_child("readers_under_caps", reader, examples, tmp_path)) > 0
